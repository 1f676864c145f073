# PPO trains the action expert of π0.5 on LIBERO-Spatial. All three sides take turns on eight GPUs.
config_paths: [train.yaml]
cluster:
  n_gpus_per_node: 8
  component_placement:
    actor,env,rollout: all
simulator:
  resources_servers:
    libero: {suite: libero_spatial, max_envs: 8}
policy_model:
  responses_api_models:
    vla_model:
      resources_server: simulator
      family: pi05
      model_name: lerobot/pi05_libero_finetuned
      tokenizer: google/paligemma-3b-pt-224
      cameras: {base: agentview, left_wrist: wrist}
      state: [eef_pos, eef_axis_angle, gripper_qpos]
      chunk_size: 5
      flow: {steps: 5}
robot:
  responses_api_agents:
    embodied_agent: {model_server: policy_model, resources_server: simulator, num_envs: 8}
trainer:
  experiment_name: pi05_libero
  max_steps: 300
  groups_per_step: 64
  group_size: 1
  advantage: gae
  embodied: {epochs: 1, mini_batch_size: 2048}
  vla: {micro_batch_size: 64}
  learning_rate: 5.0e-6
  adam_betas: [0.9, 0.95]
  validate_every: 20
  validation_params: {temperature: 0}
  save_episodes: 0
