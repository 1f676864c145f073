counter:
  resources_servers:
    example_counter: {}
counter_agent:
  responses_api_agents:
    simple_agent:
      model_server: policy_model
      resources_server: counter
      datasets:
        - {name: example, type: example, source: rollmesh, jsonl_fpath: resources_servers/example_counter/data/example.jsonl}
