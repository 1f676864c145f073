# Searches a small bundled corpus. Set `documents` for your own, or `provider` for the web.
google_search:
  resources_servers:
    google_search: {}
google_search_simple_agent:
  responses_api_agents:
    simple_agent:
      model_server: policy_model
      resources_server: google_search
      datasets:
        - {name: example, type: example, source: rollmesh, jsonl_fpath: resources_servers/google_search/data/example.jsonl}
