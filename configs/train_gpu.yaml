# Qwen3-0.6B learns maths on one GPU, which the sampler and the trainer share.
# Name your data with +train_fpath=train.jsonl +validation_fpath=test.jsonl.
# Qwen3-4B with LoRA: +model_name=Qwen/Qwen3-4B +trainer.lora=true +trainer.learning_rate=1e-5
# In float16, which brings the sampler closer to the trainer: +dtype=float16
config_paths: [train_math.yaml]
model_name: Qwen/Qwen3-0.6B
dtype: auto
policy_model:
  dtype: ${dtype}
  max_new_tokens: 1024
  # With thinking, most replies would be cut at that limit.
  chat_template_kwargs: {enable_thinking: false}
trainer:
  experiment_name: gpu
  dtype: ${dtype}
  groups_per_step: 16
  group_size: 8
