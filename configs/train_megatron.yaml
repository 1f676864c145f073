# Qwen3-30B-A3B on maths, on three nodes of eight GPUs: sixteen Megatron ranks train while eight GPUs sample.
# Name your data with +train_fpath=train.jsonl, and start it with +launcher=ray or ng_slurm.
config_paths:
  - base/servers/math.yaml
  - train.yaml
model_name: Qwen/Qwen3-30B-A3B
cluster:
  n_nodes: 3
  n_gpus_per_node: 8
  component_placement:
    trainer: 0-15
    policy_model: 16-23
policy_model:
  responses_api_models:
    sglang_model:
      model_name: ${model_name}
      launch: true
      tp_size: 2
      max_model_len: 16384
      max_new_tokens: 8192
trainer:
  experiment_name: megatron
  backend: megatron
  megatron: {tensor_parallel: 2, expert_parallel: 8}
  weight_sync: broadcast
  max_steps: 500
  groups_per_step: 64
  num_samples_in_parallel: 512
  max_staleness: 1
  # One ratio for each sequence bears experts that change places better than one for each token.
  loss: gspo
  learning_rate: 1e-6
  warmup_steps: 10
