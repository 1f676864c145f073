# PPO learns to balance CartPole's pole.
config_paths: [train.yaml]
cartpole:
  resources_servers:
    gymnasium_env:
      env_id: CartPole-v1
policy_model:
  responses_api_models:
    action_model:
      resources_server: cartpole
cartpole_agent:
  responses_api_agents:
    embodied_agent:
      model_server: policy_model
      resources_server: cartpole
      num_envs: 20
      # As long as an episode can be, so that training sees every part of one.
      rollout_steps: 500
      datasets:
        - {type: train, jsonl_fpath: resources_servers/gymnasium_env/data/cartpole.jsonl}
        - {type: validation, jsonl_fpath: resources_servers/gymnasium_env/data/cartpole_validation.jsonl}
trainer:
  experiment_name: cartpole
  max_steps: 16
  groups_per_step: 1
  group_size: 1
  advantage: gae
  embodied: {epochs: 10, mini_batch_size: 250, reward_scale: 0.1}
  learning_rate: 1e-3
  max_grad_norm: 0.5
  validate_every: null
  validation_params: {temperature: 0}
  save_episodes: 0
