# SmolLM2-135M-Instruct learns the form of a tool call from a few chats. train_tools_rl.yaml goes on from here.
config_paths:
  - train_sft.yaml
  - resources_servers/example_weather_call/configs/example_weather_call.yaml
policy_model:
  max_new_tokens: 32
trainer:
  experiment_name: tools
  trial_name: sft
  train_fpath: resources_servers/example_weather_call/data/chats.jsonl
  max_steps: 4
  batch_size: 8
  learning_rate: 1e-4
  # Only before and after.
  validate_every: null
  validation_params: {temperature: 0}
