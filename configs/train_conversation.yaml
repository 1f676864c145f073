# SmolLM2-135M-Instruct learns a conversation of two turns, in a few minutes on a laptop's CPU.
config_paths:
  - base/models/policy.yaml
  - resources_servers/example_recall/configs/example_recall.yaml
  - train.yaml
policy_model:
  # Enough for a name. A longer reply is cut, which ends the episode.
  max_new_tokens: 3
trainer:
  experiment_name: conversation
  max_steps: 10
  groups_per_step: 16
  group_size: 8
  learning_rate: 1.5e-5
  # Only before and after.
  validate_every: null
  validation_params: {temperature: 0}
