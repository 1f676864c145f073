# A small model of the real π0 class imitates a clumsy demonstrator, and GRPO on success then makes it better than that.
config_paths: [train.yaml]
pointing:
  resources_servers:
    gymnasium_env:
      env_id: resources_servers/gymnasium_env/pointing.py:Pointing
      reward: success
      max_envs: 512
policy_model:
  responses_api_models:
    vla_model:
      resources_server: pointing
      family: pi0
      new_model: {words: [go to the, " red", " blue", " block"]}
      cameras: {base: camera}
      chunk_size: 4
      flow: {steps: 4}
      max_batch_size: 256
      threads: 1
pointing_agent:
  responses_api_agents:
    embodied_agent:
      model_server: policy_model
      resources_server: pointing
      num_envs: 32
      datasets:
        - {type: train, jsonl_fpath: resources_servers/gymnasium_env/data/pointing.jsonl}
        - {type: validation, jsonl_fpath: resources_servers/gymnasium_env/data/pointing_validation.jsonl}
trainer:
  experiment_name: pi0_small
  max_steps: 20
  groups_per_step: 2
  group_size: 8
  embodied: {epochs: 1, mini_batch_size: 256}
  vla:
    # No part of it is pretrained.
    trains: all
    micro_batch_size: 256
    warm_start:
      demonstrations: resources_servers/gymnasium_env/pointing.py:demonstrations
      steps: 2000
      batch_size: 64
      learning_rate: 2.0e-3
  learning_rate: 1.0e-4
  validation_params: {temperature: 0}
  save_episodes: 0
  # Its tensors are so small that threads would mostly wait for each other.
  threads: 1
