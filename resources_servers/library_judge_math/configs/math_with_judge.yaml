# The same servers under the keys that NeMo Gym's commands use.
math_with_judge:
  resources_servers:
    library_judge_math: {}
math_with_judge_simple_agent:
  responses_api_agents:
    simple_agent:
      model_server: policy_model
      resources_server: math_with_judge
      datasets:
        - {name: example, type: example, source: rollmesh, jsonl_fpath: resources_servers/library_judge_math/data/example.jsonl}
