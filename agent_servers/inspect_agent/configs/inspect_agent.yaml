# A task of Inspect. Choose another with +inspect_agent.task=inspect_evals/NAME. List a policy_model before this file.
inspect_agent:
  responses_api_agents:
    inspect_agent:
      model_server: policy_model
      task: capitals.py:capitals
