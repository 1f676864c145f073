who_is_where:
  resources_servers:
    example_who_is_where: {}
who_is_where_agent:
  responses_api_agents:
    simple_agent:
      model_server: policy_model
      resources_server: who_is_where
      datasets:
        - {name: train, type: train, jsonl_fpath: resources_servers/example_who_is_where/data/train.jsonl}
        - {name: held_out, type: validation, jsonl_fpath: resources_servers/example_who_is_where/data/validation.jsonl}
        - {name: example, type: example, source: rollmesh, jsonl_fpath: resources_servers/example_who_is_where/data/example.jsonl}
