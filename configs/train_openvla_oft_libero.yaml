# GRPO on success trains all of OpenVLA-OFT on LIBERO-10. All three sides take turns on eight GPUs.
config_paths: [train.yaml]
cluster:
  n_gpus_per_node: 8
  component_placement:
    actor,env,rollout: all
simulator:
  resources_servers:
    libero: {suite: libero_10, max_envs: 8}
policy_model:
  responses_api_models:
    vla_model:
      resources_server: simulator
      family: openvla_oft
      model_name: Haozhan72/Openvla-oft-SFT-libero10-traj1
      unnorm_key: libero_10_no_noops
      cameras: {base: agentview}
      crop_area: 0.9
      chunk_size: 8
      gripper: opens_at_minus_1
      temperature: 1.6
robot:
  responses_api_agents:
    embodied_agent: {model_server: policy_model, resources_server: simulator, num_envs: 4}
trainer:
  experiment_name: openvla_oft_libero
  max_steps: 300
  groups_per_step: 16
  group_size: 8
  embodied: {epochs: 1, mini_batch_size: 8192}
  vla: {ratio: token, micro_batch_size: 8}
  clip_high: 0.28
  learning_rate: 2.0e-5
  validate_every: 20
  validation_params: {temperature: 0}
  save_episodes: 0
