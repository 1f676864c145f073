# Choose the task with +reasoning_gym.task=NAME. Its questions are generated, so no dataset is needed.
reasoning_gym:
  resources_servers:
    reasoning_gym: {}
reasoning_gym_simple_agent:
  responses_api_agents:
    simple_agent: {model_server: policy_model, resources_server: reasoning_gym}
