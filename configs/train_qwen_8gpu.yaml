# Qwen3-8B on eight GPUs: four SGLang engines sample while four FSDP2 ranks train, on maths and terminal tasks.
# Name your data with +math_fpath=train.jsonl +terminal_fpath=tasks/.
config_paths:
  - base/servers/math.yaml
  - resources_servers/terminal_bench/configs/terminal_bench.yaml
  - train.yaml
model_name: Qwen/Qwen3-8B
math_fpath: null
terminal_fpath: null
cluster:
  n_gpus_per_node: 8
  component_placement:
    trainer: 0-3
    policy_model: 4-7
policy_model:
  responses_api_models:
    sglang_model:
      model_name: ${model_name}
      launch: true
      # The memory saver matters only where the trainer is placed on the same GPUs.
      engine_args: [--mem-fraction-static, 0.8, --enable-memory-saver]
      max_model_len: 16384
      max_new_tokens: 4096
trainer:
  experiment_name: qwen_8gpu
  weight_sync: broadcast
  sources:
    math_agent: {weight: 3, train_fpath: "${math_fpath}"}
    terminal_agent: {weight: 1, train_fpath: "${terminal_fpath}"}
  max_steps: 500
  groups_per_step: 64
  num_samples_in_parallel: 512
  max_staleness: 1
  loss: decoupled_ppo
  clip_high: 0.28
  learning_rate: 1e-6
  warmup_steps: 10
  micro_batch_tokens: 16384
