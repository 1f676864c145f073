# A taskset of verifiers. Choose another with +verifiers_agent.taskset=NAME. List a policy_model before this file.
verifiers_agent:
  responses_api_agents:
    verifiers_agent:
      model_server: policy_model
      taskset: spell_backwards.py
