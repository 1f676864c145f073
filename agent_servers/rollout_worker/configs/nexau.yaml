# A NexRL recipe. Copy it with agent_workspace/, and list a policy_model before it.
worker:
  responses_api_agents:
    rollout_worker:
      type: nexau
      nexau_agent_config_path: agent_workspace/agent_config.yaml
      evaluator_module_path: agent_workspace/evaluator.py:MyEvaluator
      nexau_agent_workspace: agent_workspace
      custom_rollout_worker_module_path: agent_workspace/my_worker.py
      custom_rollout_worker_class_name: MyWorker
      task_name: sums
      datasets:
        - {name: example, type: example, source: rollmesh, jsonl_fpath: agent_workspace/example.jsonl}
