# Reads policy_model_name, policy_base_url and policy_api_key, from env.yaml or the command line.
# Without the last two it takes OPENAI_BASE_URL and OPENAI_API_KEY.
policy_model:
  responses_api_models:
    openai_model:
      model_name: ${policy_model_name}
