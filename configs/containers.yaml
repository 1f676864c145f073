# What the shipped compose.yaml runs: the quick start, a hosted judge and a trainer.
config_paths: [quickstart.yaml, policy_and_judge.yaml, train.yaml]
judge_model_name: gpt-4o-mini
math:
  # The judge needs a key, so turn it on beside that, in env.yaml.
  should_use_judge: false
trainer:
  max_steps: 10
  train_fpath: resources_servers/library_judge_math/data/example.jsonl
# The same file on every machine.
compose: {user: "1000:1000", workdir: /work}
