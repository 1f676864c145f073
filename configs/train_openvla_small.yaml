# The task and the training of train_pi0_small.yaml, with a small policy of action tokens.
config_paths: [train_pi0_small.yaml]
policy_model:
  family: openvla
  chunk_size: 2
  flow: {steps: null}
trainer:
  experiment_name: openvla_small
  vla:
    ratio: token
    warm_start: {steps: 1500, learning_rate: 1.0e-3}
