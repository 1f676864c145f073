# DAPO (Yu et al., 2025, arXiv:2503.14476). List it after a config that trains. Its sizes are for a cluster.
trainer:
  advantage: grpo
  loss: ppo
  clip_low: 0.2
  clip_high: 0.28
  average: token
  groups_per_step: 512
  group_size: 16
  mini_batches: 16
  # Dynamic sampling: groups that are all right or all wrong are replaced, for up to ten batches in all.
  max_refills: 4608
  responses_create_params: {max_output_tokens: 20480}
  overlong_penalty: {max_tokens: 20480, buffer_tokens: 4096, factor: 1}
  learning_rate: 1e-6
  warmup_steps: 20
  validation_params: {temperature: 1, top_p: 0.7}
