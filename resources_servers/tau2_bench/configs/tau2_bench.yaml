# tau2 runs in an interpreter of its own: +tau2_bench.python=PATH. judge_model plays the user and judges.
config_paths: [configs/base/models/judge.yaml]
tau2_bench:
  resources_servers:
    tau2_bench:
      tau2_domain: retail
      user_model_server: judge_model
tau2_bench_simple_agent:
  responses_api_agents:
    simple_agent:
      model_server: policy_model
      resources_server: tau2_bench
      # tau2's own limit of 200 steps counts the user's turns and the tools' too, so it comes first.
      max_steps: 100
