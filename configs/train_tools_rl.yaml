# After train_tools_sft.yaml, the model learns which city to call its tool for.
config_paths:
  - base/models/policy.yaml
  - resources_servers/example_weather_call/configs/example_weather_call.yaml
  - train.yaml
model_name: results/tools/sft/final
policy_model:
  model_name: ${model_name}
  max_new_tokens: 32
trainer:
  experiment_name: tools
  trial_name: rl
  max_steps: 16
  groups_per_step: 12
  group_size: 8
  learning_rate: 1.5e-5
  validate_every: null
  validation_params: {temperature: 0}
