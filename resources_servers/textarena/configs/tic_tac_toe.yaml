# The policy meets itself. For another opponent, name its key with +tic_tac_toe.opponent_model_server=...
tic_tac_toe:
  resources_servers:
    textarena:
      game: TicTacToe-v0
      opponent_model_server: policy_model
tic_tac_toe_simple_agent:
  responses_api_agents:
    simple_agent:
      model_server: policy_model
      resources_server: tic_tac_toe
