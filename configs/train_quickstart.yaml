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
  # The answer is the first person in a fifth of these tasks. At a third, some runs settle on copying the prompt.
  train_fpath: resources_servers/example_who_is_where/data/fewer_first.jsonl
  # Only before and after: on a CPU, 100 prompts take as long as three steps.
  validation_limit: 100
  validate_every: null
  validation_params: {temperature: 0}
