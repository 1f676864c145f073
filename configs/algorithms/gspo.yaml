# GSPO (Zheng et al., 2025, arXiv:2507.18071). List it after a config that trains.
trainer:
  advantage: grpo
  loss: gspo
  clip_low: 3e-4
  clip_high: 4e-4
  average: sequence
  mini_batches: 4
