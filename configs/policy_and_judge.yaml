# Maths on the embedded model, with a hosted judge for the answers that the library rejects: +judge_model_name=...
config_paths: [dev.yaml, base/models/judge.yaml]
math:
  judge_model_server: judge_model
