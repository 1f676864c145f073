search:
  resources_servers:
    google_search: {}
search_agent:
  responses_api_agents:
    simple_agent:
      model_server: policy_model
      resources_server: search
      datasets:
        - {name: example, type: example, source: rollmesh, jsonl_fpath: resources_servers/google_search/data/example.jsonl}
