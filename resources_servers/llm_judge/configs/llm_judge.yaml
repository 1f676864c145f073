config_paths: [configs/base/models/judge.yaml]
llm_judge:
  resources_servers:
    llm_judge:
      judge_model_server: judge_model
llm_judge_simple_agent:
  responses_api_agents:
    simple_agent:
      model_server: policy_model
      resources_server: llm_judge
      datasets:
        - {name: example, type: example, source: rollmesh, jsonl_fpath: resources_servers/llm_judge/data/example.jsonl}
