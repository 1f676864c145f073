weather_call:
  resources_servers:
    example_weather_call: {}
weather_call_agent:
  responses_api_agents:
    simple_agent:
      model_server: policy_model
      resources_server: weather_call
