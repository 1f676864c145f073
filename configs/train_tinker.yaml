# Qwen3-8B learns Countdown on Tinker, with no GPU here. The tasks and replies go to Thinking Machines, which charges
# the key in TINKER_API_KEY, unless TINKER_BASE_URL names another service.
config_paths:
  - models_servers/tinker_model/configs/tinker_model.yaml
  - resources_servers/countdown/configs/countdown.yaml
  - train.yaml
policy_model:
  max_new_tokens: 1024
  # With thinking, most replies would be cut at that limit.
  chat_template_kwargs: {enable_thinking: false}
trainer:
  experiment_name: tinker
  backend: tinker
  lora: {rank: 32}
  learning_rate: 4e-5
  max_steps: 20
  groups_per_step: 16
  group_size: 8
  validation_limit: 128
  validation_params: {temperature: 0}
