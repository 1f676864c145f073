# Dr. GRPO (Liu et al., 2025, arXiv:2503.20783). List it after a config that trains.
# It divides neither by a group's standard deviation nor by a reply's length.
trainer:
  advantage: grpo_no_std
  loss: ppo
  clip_low: 0.2
  clip_high: 0.2
  average: constant
  average_length: 3000
  groups_per_step: 128
  group_size: 8
  responses_create_params: {max_output_tokens: 3000}
  learning_rate: 1e-6
  adam_betas: [0.9, 0.95]
