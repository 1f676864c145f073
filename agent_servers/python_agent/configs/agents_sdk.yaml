# Maths with the agent in agents_sdk.py, which needs `pip install openai-agents`. List a policy_model before this file.
math:
  resources_servers:
    library_judge_math: {}
agents_sdk_agent:
  responses_api_agents:
    python_agent:
      function: agents_sdk.py:solve
      model_server: policy_model
      resources_server: math
      datasets:
        - {name: example, type: example, source: rollmesh, jsonl_fpath: resources_servers/library_judge_math/data/example.jsonl}
