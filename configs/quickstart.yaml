# Maths word problems on a small model that runs on a laptop's CPU.
config_paths: [base/models/policy.yaml, base/servers/math.yaml]
policy_model:
  max_new_tokens: 192
