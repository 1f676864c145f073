squares:
  resources_servers:
    example_squares: {}
squares_agent:
  responses_api_agents:
    simple_agent:
      model_server: policy_model
      resources_server: squares
