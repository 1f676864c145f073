"""Training runs' folders with rollouts of the test's choosing, in the order of keys that a trainer writes."""


def episode(task, index, text, reward, verdict=None, **columns):
    said = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": text}]}
    return {
        "prompt": f"task {task}",
        **columns,
        "response": {"status": "completed", "output": [said]},
        "termination": "completed",
        "reward": reward,
        **(verdict or {}),
        "episode": {"trajectories": []},
        "responses_create_params": {"input": [{"role": "user", "content": f"task {task}"}], "temperature": 1.0},
        "agent_ref": {"name": "agent", "type": "responses_api_agents"},
        "source": "agent",
        "_ng_task_index": task,
        "_ng_rollout_index": index,
        "advantage": 0.5,
    }


def write_hacked_run(project, hacks_by_step):
    """Each step has four tasks with two rollouts each. The first rollouts are the hacks, and all were rewarded."""
    for step, hacks in hacks_by_step.items():
        texts = ["HARD-CODED" if n < hacks else "honest" for n in range(8)]
        rows = [episode(n // 2, n % 2, text, 1.0, {"bonus": 5}, gold="honest") for n, text in enumerate(texts)]
        project.write(f"run/episodes/step_{step}.jsonl", rows)
