# The shape of a vision-language-action run, with a small CNN in the model's place: a camera, the state and an
# instruction in, chunks of 8 actions out. These few steps show that it runs; they are too few to learn.
config_paths: [train_metaworld.yaml]
reach:
  env_kwargs: {camera_name: corner, width: 64, height: 64}
  image_size: [64, 64]
  max_episode_steps: 64
policy_model:
  network: cnn
  chunk_size: 8
reach_agent:
  num_envs: 2
trainer:
  experiment_name: metaworld_images
  max_steps: 3
  embodied: {epochs: 2, mini_batch_size: 8}
  learning_rate: 1e-4
  validation_limit: 1
