# Maths from your own files: +train_fpath=train.jsonl +validation_fpath=test.jsonl +model_name=...
config_paths: [dev.yaml, train.yaml]
model_name: HuggingFaceTB/SmolLM2-135M-Instruct
policy_model:
  model_name: ${model_name}
trainer:
  experiment_name: math
  learning_rate: 1e-6
  clip_high: 0.28
  validation_limit: 256
  validation_params: {temperature: 0}
