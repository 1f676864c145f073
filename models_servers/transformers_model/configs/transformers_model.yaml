policy_model:
  responses_api_models:
    transformers_model:
      model_name: HuggingFaceTB/SmolLM2-135M-Instruct
