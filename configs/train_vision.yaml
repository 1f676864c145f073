# A tiny SmolVLM learns to name the colour at a place in a picture, in a few minutes on a laptop's CPU.
config_paths:
  - resources_servers/example_squares/configs/example_squares.yaml
  - train.yaml
policy_model:
  responses_api_models:
    # The embedded model, which first makes and warms up its own weights.
    tiny_smolvlm:
      entrypoint: resources_servers/example_squares/configs/tiny_smolvlm.py
      max_new_tokens: 3
trainer:
  experiment_name: vision
  max_steps: 80
  groups_per_step: 16
  group_size: 8
  learning_rate: 4e-4
  # Or it can settle on one place before it has learnt to read the question.
  entropy_coefficient: 0.05
  validate_every: 20
  validation_params: {temperature: 0}
