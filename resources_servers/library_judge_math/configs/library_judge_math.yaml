library_judge_math:
  resources_servers:
    library_judge_math: {}
library_judge_math_simple_agent:
  responses_api_agents:
    simple_agent:
      model_server: policy_model
      resources_server: library_judge_math
      datasets:
        - {name: example, type: example, source: rollmesh, jsonl_fpath: resources_servers/library_judge_math/data/example.jsonl}
