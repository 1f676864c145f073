# SmolLM2-135M-Instruct learns to say who is where, in a few minutes on a laptop's CPU.
config_paths:
  - base/models/policy.yaml
  - resources_servers/example_who_is_where/configs/example_who_is_where.yaml
  - train.yaml
policy_model:
  # Enough for a name. A group shares its prompt, so with replies this short a large one costs little.
  max_new_tokens: 2
trainer:
  experiment_name: quickstart
  max_steps: 20
  groups_per_step: 16
  # With 8, a run can settle on copying the prompt: the right name is then too rarely drawn to be learnt.
  group_size: 16
  learning_rate: 1.5e-5
  # Only before and after.
  validate_every: null
  validation_params: {temperature: 0}
