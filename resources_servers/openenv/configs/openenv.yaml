# Choose the environment with +openenv.env_path=FOLDER, +openenv.env_name=PACKAGE or +openenv.env_url=URL.
openenv:
  resources_servers:
    openenv: {}
openenv_simple_agent:
  responses_api_agents:
    simple_agent:
      model_server: policy_model
      resources_server: openenv
