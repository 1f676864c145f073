# mini-swe-agent on terminal tasks. docs/command-agent.md says how to install it into harnesses/mini-swe-agent.
config_paths: [terminal.yaml]
sandbox:
  harnesses: {mini-swe-agent: harnesses/mini-swe-agent}
terminal_agent:
  responses_api_agents:
    command_agent:
      model_server: policy_model
      resources_server: terminal_bench
      command: >-
        MSWEA_GLOBAL_CONFIG_DIR=$HARNESS_HOME $HARNESSES/mini-swe-agent/bin/python -I -m minisweagent
        --yolo --exit-immediately --model openai/policy --config mini.yaml --config agent.step_limit=50
        --task="$(cat)"
      env:
        # Otherwise it asks for settings, stops at a model without a price, and tries to download the prices.
        MSWEA_CONFIGURED: "true"
        MSWEA_COST_TRACKING: ignore_errors
        LITELLM_LOCAL_MODEL_COST_MAP: "True"
        # Otherwise it repeats a refused call for five minutes.
        MSWEA_MODEL_RETRY_STOP_AFTER_ATTEMPT: "3"
      datasets:
        - {name: example, type: example, source: rollmesh, jsonl_fpath: resources_servers/terminal_bench/data/tasks}
