config_paths: [resources_servers/sandbox/configs/sandbox.yaml]
comp_coding:
  resources_servers:
    comp_coding: {sandbox_server: sandbox}
comp_coding_simple_agent:
  responses_api_agents:
    simple_agent:
      model_server: policy_model
      resources_server: comp_coding
      datasets:
        - {name: example, type: example, source: rollmesh, jsonl_fpath: resources_servers/comp_coding/data/example.jsonl}
