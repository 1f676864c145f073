"""Every kind of agent trains."""

import os
import signal
from pathlib import Path

import pytest

from tests.support.project import free_port, gauge, wait_for
from tests.support.training import HELD, held_out, lines, start_training, step_rows, write_task

pytestmark = pytest.mark.training

OPENAI_ONLY = """
    import openai

    shared = openai.OpenAI(api_key="unused")

    def solve(task, base_url):
        client = shared.with_options(base_url=base_url)
        reply = client.chat.completions.create(model="any", messages=[{"role": "user", "content": task["prompt"]}])
        return (reply.choices[0].message.content or "").strip() == task["colour"]
"""
SPY = """
    def advantage(returns, tokens):
        print(sorted(map(len, returns)), file=open("groups", "a"))
        return returns
"""


def test_an_agent_on_the_openai_package_alone_learns(project, guesser):
    config = write_task(project, guesser, max_steps=16, validation_repeats=3)
    project.write("mine.py", OPENAI_ONLY)
    datasets = config["agent"]["responses_api_agents"]["simple_agent"]["datasets"]
    fields = {"function": "mine.py:solve", "model_server": "model", "datasets": datasets}
    project.write("mesh.yaml", config | {"agent": {"responses_api_agents": {"python_agent": fields}}})
    start_training(project).ends_with(0)
    before, after = held_out(project).values()
    assert before + 0.2 < after, step_rows(project)
    assert all(row["logprob_abs_diff"] < 1e-4 for row in step_rows(project))


def test_an_agent_that_sends_a_seed_of_its_own_is_refused(project, guesser):
    config = write_task(project, guesser, max_steps=1, validation_limit=1)
    project.write("mine.py", OPENAI_ONLY.replace('model="any"', 'model="any", seed=42'))
    datasets = config["agent"]["responses_api_agents"]["simple_agent"]["datasets"]
    fields = {"function": "mine.py:solve", "model_server": "model", "datasets": datasets}
    project.write("mesh.yaml", config | {"agent": {"responses_api_agents": {"python_agent": fields}}})
    assert "'agent' can't be trained with: with a request's own seed" in start_training(project).ends_with(2).stderr


def test_the_solver_judge_recipe_outlives_one_of_its_remote_agents(project, guesser):
    # The recipe's own task is beyond a tiny model, so the verifier is one that it can sometimes satisfy.
    write_task(project, guesser)
    project.write("spy.py", SPY)
    project.write("held.py", HELD)
    recipe = "+config_paths=[configs/remote_agent.yaml]"
    far = project.start(
        "ng_run", recipe, "+head_server.port=0", "+solver_judge.port=0", "+countdown.entrypoint=held.py"
    ).ready()
    agents = [far.instance("solver_judge", replica) for replica in range(2)]
    endpoints = ",".join([f"http://127.0.0.1:{free_port()}", *(agent["url"] for agent in agents)])
    settings = [
        f"+model_name={guesser}",
        f"+remote_agent.endpoints=[{endpoints}]",
        "+train_fpath=train.jsonl",
        "+output_dir=run",
    ]
    settings += [
        "+max_steps=6",
        "+policy_model.max_new_tokens=3",
        "+trainer.groups_per_step=3",
        "+trainer.advantage=spy.py:advantage",
    ]
    training = project.start("ng_train", "+config_paths=[configs/train_solver_judge.yaml]", *settings)

    wait_for(lambda: gauge(agents[0]["url"], "requests_in_flight") or training.process.poll() is not None, 200)
    os.kill(agents[0]["pid"], signal.SIGKILL)
    project.write("go", "")
    assert "trying the rollout again" in training.ends_with(0).stderr

    assert "torch" not in Path(f"/proc/{agents[1]['pid']}/maps").read_text()
    rows = step_rows(project)
    assert [(row["scored"], row["failed"]) for row in rows] == [(12, 0)] * 6
    assert all(row["logprob_abs_diff"] < 1e-4 and 0 <= row["solver_acc"] <= 1 and "judge_acc" in row for row in rows)
    assert set((project.folder / "groups").read_text().splitlines()) == {"[4, 4, 4, 8, 8, 8]"}
    trajectories = lines(project.folder / "run/episodes/step_6.jsonl")[0]["episode"]["trajectories"]
    sequences = [sequence for trajectory in trajectories for sequence in trajectory["payload"]["sequences"]]
    assert [trajectory["role"] for trajectory in trajectories] == ["solver", "solver", "judge"]
    assert [set(sequence["versions"]) for sequence in sequences] == [{-1, 5}] * 3


def test_workers_train_on_one_mixed_file(project, guesser):
    config = write_task(project, guesser, max_steps=1, groups_per_step=2, save_episodes="all")
    worker = {"type": "simple", "model_server": "model", "temperature": 0.5, "max_response_length": 1}
    more = {"config_paths": ["configs/multi_task.yaml"], "worker": {"responses_api_agents": {"rollout_worker": worker}}}
    project.write("mesh.yaml", config | more)
    project.write(
        "mixed.jsonl",
        [{"prompt": "say red", "colour": "red", "answer": "red", "data_source": key} for key in ("agent", "worker")],
    )
    start_training(project, "+agent_name=multi_task_agent", "+train_fpath=mixed.jsonl").ends_with(0)
    [row] = step_rows(project)
    assert (row["agent/scored"], row["worker/scored"], row["worker/truncated_share"]) == (8, 8, 1)
    turns = {
        (
            line["agent_ref"]["name"],
            line["episode"]["trajectories"][0]["payload"]["sequences"][0]["turns"][0]["temperature"],
        )
        for line in lines(project.folder / "run/episodes/step_1.jsonl")
    }
    assert turns == {("agent", 1), ("worker", 0.5)}
