countdown:
  resources_servers:
    countdown: {}
countdown_simple_agent:
  responses_api_agents:
    simple_agent:
      model_server: policy_model
      resources_server: countdown
      datasets:
        - {name: example, type: example, source: rollmesh, jsonl_fpath: resources_servers/countdown/data/example.jsonl}
