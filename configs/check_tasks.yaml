# For `make check-tasks`: a model that does nothing.
config_paths: [offline_tasks.yaml]
policy_model:
  responses_api_models:
    mock_model: {replies: [Done.]}
sandbox:
  provider: docker
  max_containers: 8
max_consecutive_failures: 1000000
