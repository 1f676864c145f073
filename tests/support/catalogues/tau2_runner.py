"""A program for tau2's interpreter: tau2's own runner, with its models at URLs. It prints what each task got."""

import json
import sys


def main(domain, urls, limits, task_ids):
    from tau2 import config
    from tau2.data_model.simulation import TextRunConfig
    from tau2.registry import registry
    from tau2.runner.build import build_text_orchestrator
    from tau2.runner.simulation import run_simulation

    def at(key):
        return {"api_base": f"{urls[key]}/v1", "api_key": "none", "num_retries": 0}

    config.DEFAULT_LLM_NL_ASSERTIONS_ARGS.update(at("judge"), custom_llm_provider="openai")
    models = {"llm_agent": "openai/mock", "llm_args_agent": at("model")}
    models |= {"llm_user": "openai/mock", "llm_args_user": at("user")}
    tasks = {task.id: task for task in registry.get_tasks_loader(domain)(None)}
    played = []
    for task_id in task_ids:
        run = run_simulation(build_text_orchestrator(TextRunConfig(domain=domain, **models, **limits), tasks[task_id]))
        results = [m.content for m in run.messages if m.role == "tool" and m.requestor == "assistant"]
        played.append({"reward": run.reward_info.reward, "ending": run.termination_reason.value, "results": results})
    print(json.dumps(played))


if __name__ == "__main__":
    main(*json.loads(sys.argv[1]))
