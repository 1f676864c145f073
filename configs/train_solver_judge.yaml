# Countdown with two solvers and a judge, played by the agents that `ng_run "+config_paths=[configs/remote_agent.yaml]"`
# serves. `python -m resources_servers.countdown.generate` writes tasks for +train_fpath.
config_paths: [base/models/policy.yaml, train.yaml]
model_name: HuggingFaceTB/SmolLM2-135M-Instruct
policy_model:
  model_name: ${model_name}
remote_agent:
  responses_api_agents:
    remote_agent:
      model_server: policy_model
      endpoints: [http://127.0.0.1:5100, http://127.0.0.1:5101]
      datasets:
        - {name: example, type: example, jsonl_fpath: resources_servers/countdown/data/example.jsonl}
trainer:
  experiment_name: solver_judge
  group_size: 4
