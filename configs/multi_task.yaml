# Add this to a config with several agents, to train on one mixed file or to serve them all at one address.
multi_task_agent:
  responses_api_agents:
    multi_task_agent: {}
