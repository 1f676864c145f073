recall:
  resources_servers:
    example_recall: {}
recall_agent:
  responses_api_agents:
    simple_agent:
      model_server: policy_model
      resources_server: recall
