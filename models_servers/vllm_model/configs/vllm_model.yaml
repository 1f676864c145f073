# A running vLLM at policy_base_url, with policy_api_key if it needs one.
# Add `tokenizer` to get exact token ids, or `launch: true` to have vLLM started.
policy_model:
  responses_api_models:
    vllm_model:
      model_name: ${policy_model_name}
