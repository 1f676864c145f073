# Terminal tasks. Most real ones download while they are built and tested, so those two phases have the network.
config_paths: [resources_servers/sandbox/configs/sandbox.yaml]
terminal_bench:
  resources_servers:
    terminal_bench:
      sandbox_server: sandbox
      network_build: true
      network_tests: true
terminal_agent:
  responses_api_agents:
    simple_agent:
      model_server: policy_model
      resources_server: terminal_bench
      max_turns: 10
      datasets:
        - {name: example, type: example, source: rollmesh, jsonl_fpath: resources_servers/terminal_bench/data/tasks}
