# It samples at Thinking Machines, with the key in TINKER_API_KEY, unless TINKER_BASE_URL names another service.
policy_model:
  responses_api_models:
    tinker_model:
      model_name: Qwen/Qwen3-8B
      base_url: ${oc.env:TINKER_BASE_URL,public}
