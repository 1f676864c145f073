# The same servers under the keys that NeMo Gym's commands use.
example_session_state_mgmt_resources_server:
  resources_servers:
    example_counter: {}
example_session_state_mgmt_simple_agent:
  responses_api_agents:
    simple_agent:
      model_server: policy_model
      resources_server: example_session_state_mgmt_resources_server
      datasets:
        - {name: example, type: example, source: rollmesh, jsonl_fpath: resources_servers/example_counter/data/example.jsonl}
