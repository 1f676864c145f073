# A running SGLang at policy_base_url. Add `launch: true` to have it started instead.
policy_model:
  responses_api_models:
    sglang_model:
      model_name: ${policy_model_name}
