# SmolLM2-135M-Instruct learns to say who is where, in a few minutes on a laptop's CPU.
config_paths:
  - base/models/policy.yaml
  - resources_servers/example_who_is_where/configs/example_who_is_where.yaml
  - train.yaml
policy_model:
  max_new_tokens: 8
trainer:
  experiment_name: quickstart
  max_steps: 25
  groups_per_step: 8
  group_size: 8
  learning_rate: 2e-5
  # Only before and after: on a CPU, 200 prompts take as long as six steps.
  validate_every: null
  validation_params: {temperature: 0}
