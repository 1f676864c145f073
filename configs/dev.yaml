# The least that runs: one model and one task.
config_paths: [base/models/policy.yaml, base/servers/math.yaml]
