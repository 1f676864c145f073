# PPO teaches Meta-World's arm to reach a goal. Every episode has a goal of its own, so validation's are unseen.
config_paths: [train.yaml]
reach:
  resources_servers:
    gymnasium_env:
      env_id: Meta-World/MT1
      env_kwargs: {env_name: reach-v3}
      # Meta-World allows 500. Any goal can be reached in far fewer.
      max_episode_steps: 100
      max_envs: 20
policy_model:
  responses_api_models:
    action_model:
      resources_server: reach
      network_kwargs: {normalize_state: true, log_std: -0.5}
reach_agent:
  responses_api_agents:
    embodied_agent:
      model_server: policy_model
      resources_server: reach
      num_envs: 20
      datasets:
        - {type: train, jsonl_fpath: resources_servers/gymnasium_env/data/reach.jsonl}
        - {type: validation, jsonl_fpath: resources_servers/gymnasium_env/data/reach_validation.jsonl}
trainer:
  experiment_name: metaworld
  max_steps: 40
  groups_per_step: 1
  group_size: 1
  advantage: gae
  embodied: {epochs: 10, mini_batch_size: 250, reward_scale: 0.02, discount: 0.9, gae_lambda: 0.8}
  learning_rate: 1e-3
  max_grad_norm: 0.5
  validate_every: null
  validation_params: {temperature: 0}
  save_episodes: 0
