weather:
  resources_servers:
    example_simple_weather: {}
weather_agent:
  responses_api_agents:
    simple_agent:
      model_server: policy_model
      resources_server: weather
      datasets:
        - {name: example, type: example, source: rollmesh, jsonl_fpath: resources_servers/example_simple_weather/data/example.jsonl}
