# Add this to a config that evaluates `policy_model`, and ng_train trains it with that config's agents.
trainer:
  trainer_server:
    policy_trainer:
      model_server: policy_model
