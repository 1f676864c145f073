# The same servers under the keys that NeMo Gym's commands use.
config_paths: [resources_servers/sandbox/configs/sandbox.yaml]
code_gen:
  resources_servers:
    comp_coding: {sandbox_server: sandbox}
code_gen_simple_agent:
  responses_api_agents:
    simple_agent:
      model_server: policy_model
      resources_server: code_gen
      datasets:
        - {name: example, type: example, source: rollmesh, jsonl_fpath: resources_servers/comp_coding/data/example.jsonl}
