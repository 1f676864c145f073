# A hosted judge, named by judge_model_name. It is asked at the policy's endpoint (policy_base_url and
# policy_api_key, else OPENAI_BASE_URL and OPENAI_API_KEY) unless judge_model.base_url and judge_model.api_key are set.
# The run stops if another model answers there.
judge_model:
  responses_api_models:
    openai_model:
      model_name: ${judge_model_name}
