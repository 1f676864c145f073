# The task and the training of train_pi0_small.yaml, with a small policy of action tokens.
config_paths: [train_pi0_small.yaml]
policy_model:
  family: openvla_oft
  flow: {steps: null}
trainer:
  experiment_name: openvla_oft_small
  vla: {ratio: token}
