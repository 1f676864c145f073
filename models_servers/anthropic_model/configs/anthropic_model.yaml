# List this after any config to put Claude in the place of its policy.
# It reads policy_model_name, from env.yaml or the command line, and takes its key from ANTHROPIC_API_KEY.
policy_model:
  responses_api_models:
    anthropic_model:
      model_name: ${policy_model_name}
