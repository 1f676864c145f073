# The policy serves an editor, and learns from which of its completions are accepted. See docs/feedback.md.
config_paths: [base/models/policy.yaml, train.yaml]
policy_model:
  port: 8081
  keep_completions: 10000
trainer:
  port: 8082
  experiment_name: feedback
  feedback: {reports_per_step: 16}
  learning_rate: 1.0e-5
  # Until it is stopped.
  max_steps: 1000000
