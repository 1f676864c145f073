example_counter:
  resources_servers:
    example_counter: {}
example_counter_simple_agent:
  responses_api_agents:
    simple_agent:
      model_server: policy_model
      resources_server: example_counter
      datasets:
        - {name: example, type: example, source: rollmesh, jsonl_fpath: resources_servers/example_counter/data/example.jsonl}
