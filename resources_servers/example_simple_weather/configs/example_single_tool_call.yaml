# The same servers under the keys that NeMo Gym's commands use.
example_single_tool_call:
  resources_servers:
    example_simple_weather: {}
example_single_tool_call_simple_agent:
  responses_api_agents:
    simple_agent:
      model_server: policy_model
      resources_server: example_single_tool_call
      datasets:
        - {name: example, type: example, source: rollmesh, jsonl_fpath: resources_servers/example_simple_weather/data/example.jsonl}
