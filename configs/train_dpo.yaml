# Direct preference optimisation on the pairs of ng_export: +model_name=... +train_fpath=rollouts_preference.jsonl
config_paths: [train_sft.yaml]
trainer:
  experiment_name: dpo
  loss: dpo
  dpo_beta: 0.1
  learning_rate: 1e-6
