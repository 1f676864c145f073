mcqa:
  resources_servers:
    mcqa: {}
mcqa_simple_agent:
  responses_api_agents:
    simple_agent:
      model_server: policy_model
      resources_server: mcqa
      datasets:
        - {name: example, type: example, source: rollmesh, jsonl_fpath: resources_servers/mcqa/data/example.jsonl}
