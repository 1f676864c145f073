# One model trains on a NeMo Gym server, a reasoning-gym task and a game. It needs +nemo_gym_python=PATH.
config_paths:
  - base/models/policy.yaml
  - resources_servers/example_multi_turn_gymnasium/configs/example_multi_turn_gymnasium.yaml
  - resources_servers/reasoning_gym/configs/reasoning_gym.yaml
  - resources_servers/textarena/configs/textarena.yaml
  - train.yaml
reasoning_gym:
  task: chain_sum
trainer:
  experiment_name: catalogues
  sources:
    nemo_gym: {agent: example_multi_turn_gymnasium_agent}
    sums: {agent: reasoning_gym_simple_agent, weight: 2}
    game: {agent: textarena_simple_agent}
