# Choose another game with +textarena.game=... In games of several players, the policy meets itself.
textarena:
  resources_servers:
    textarena:
      game: GuessTheNumber-v0
      opponent_model_server: policy_model
textarena_simple_agent:
  responses_api_agents:
    simple_agent:
      model_server: policy_model
      resources_server: textarena
      max_steps: 200
