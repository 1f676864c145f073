# Echoes the prompt. Give it `replies` or `scripts` to say something else.
policy_model:
  responses_api_models:
    mock_model: {}
