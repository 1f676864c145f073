# Supervised fine-tuning on chats: +model_name=... +train_fpath=chats.jsonl, and perhaps +validation_fpath=...
config_paths: [base/models/policy.yaml, train.yaml]
model_name: HuggingFaceTB/SmolLM2-135M-Instruct
policy_model:
  model_name: ${model_name}
trainer:
  experiment_name: sft
  loss: sft
  learning_rate: 2e-5
  learning_rate_schedule: cosine
  save_every: 50
