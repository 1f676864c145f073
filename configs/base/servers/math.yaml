math:
  resources_servers:
    library_judge_math: {}
math_agent:
  responses_api_agents:
    simple_agent:
      model_server: policy_model
      resources_server: math
      datasets:
        - {name: example, type: example, source: rollmesh, jsonl_fpath: resources_servers/library_judge_math/data/example.jsonl}
