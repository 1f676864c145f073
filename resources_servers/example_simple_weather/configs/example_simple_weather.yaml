example_simple_weather:
  resources_servers:
    example_simple_weather: {}
example_simple_weather_simple_agent:
  responses_api_agents:
    simple_agent:
      model_server: policy_model
      resources_server: example_simple_weather
      datasets:
        - {name: example, type: example, source: rollmesh, jsonl_fpath: resources_servers/example_simple_weather/data/example.jsonl}
