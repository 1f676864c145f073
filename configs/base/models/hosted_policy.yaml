# List this after any config in this folder to put an OpenAI-compatible endpoint in the embedded model's place.
# Without policy_base_url and policy_api_key it takes OPENAI_BASE_URL and OPENAI_API_KEY.
config_paths: [policy.yaml]
policy_model:
  responses_api_models:
    openai_model:
      model_name: ${policy_model_name}
