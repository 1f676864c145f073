# PPO trains a LoRA adapter of OpenVLA in ManiSkill's twin of the Bridge robot, on eight GPUs.
# The task needs its assets: python -m mani_skill.utils.download_asset PutCarrotOnPlateInScene-v1
config_paths: [train.yaml]
cluster:
  n_gpus_per_node: 8
  component_placement:
    actor: 0-7
    env: 0-3
    rollout: 4-7
simulator:
  resources_servers:
    maniskill: {env_id: PutCarrotOnPlateInScene-v1, obs_mode: rgb+segmentation, max_episode_steps: 80, max_envs: 32}
policy_model:
  responses_api_models:
    vla_model:
      resources_server: simulator
      family: openvla
      model_name: openvla/openvla-7b
      unnorm_key: bridge_orig
      cameras: {base: 3rd_view_camera}
      gripper: opens_at_1
robot:
  responses_api_agents:
    embodied_agent: {model_server: policy_model, resources_server: simulator, num_envs: 32, rollout_steps: 160}
trainer:
  experiment_name: openvla_maniskill
  max_steps: 300
  groups_per_step: 4
  group_size: 1
  advantage: gae
  lora: {rank: 32}
  embodied: {epochs: 1, mini_batch_size: 640}
  vla: {ratio: action, micro_batch_size: 8, head_learning_rate: 3.0e-3}
  learning_rate: 1.0e-4
  max_grad_norm: 10
  validate_every: 20
  validation_params: {temperature: 0}
  save_episodes: 0
