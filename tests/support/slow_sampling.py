"""A training run under `auto` whose sampling is slow, and whose environment counts every rollout that it scores."""

import json

from tests.support.project import wait_for
from tests.support.training import lines, step_rows, write_task

# Each replica answers one call at a time, as a GPU that is full would.
SLOW_MODEL = """
    import asyncio, os
    from models_servers.transformers_model import app

    class Slow(app.TransformersModel):
        one_at_a_time = asyncio.Lock()

        async def chat(self, request, caller):
            async with self.one_at_a_time:
                await asyncio.sleep(0.1)
            with open("sampled", "a") as file:
                print(os.environ["CUDA_VISIBLE_DEVICES"], file=file)
            return await super().chat(request, caller)
"""
ROLLOUTS_PER_STEP = 8


def write_slow_task(project, model, cluster, **trainer):
    project.write("slow.py", SLOW_MODEL)
    engine = ("slow_model", {"entrypoint": "slow.py", "device": "cpu"})
    fields = {"groups_per_step": 2, "group_size": 4, "device": "cpu", "save_every": 2, "max_steps": 100_000}
    config = write_task(project, model, engine=engine, **fields | trainer)
    del config["agent"]["responses_api_agents"]["simple_agent"]["datasets"][1]
    project.write("mesh.yaml", config | {"cluster": cluster | {"component_placement": "auto"}})


def moves(project):
    file = project.folder / "run/auto_placement.json"
    return json.loads(file.read_text()) if file.exists() else []


def splits(project):
    """Each step's GPUs of the trainer and of the sampler."""
    return [(row["trainer_gpus"], row["sampler_gpus"]) for row in step_rows(project)]


def until(training, condition):
    wait_for(lambda: condition() or training.process.poll() is not None, 600)
    assert condition(), training.output


def sampled_on(project):
    """The GPU of each reply, in order."""
    return (project.folder / "sampled").read_text().split()


def assert_nothing_lost(project):
    rows = step_rows(project)
    assert [row["step"] for row in rows] == list(range(1, len(rows) + 1))
    assert {(row["scored"], row["failed"]) for row in rows} == {(ROLLOUTS_PER_STEP, 0)}
    assert lines(project.folder / "run/failures.jsonl") == []
    assert len(sampled_on(project)) == ROLLOUTS_PER_STEP * len(rows)
    state = json.loads((project.folder / f"run/checkpoints/step_{len(rows)}/trainer_state.json").read_text())
    assert state["data"] == {"drawn": {"agent": 2 * len(rows)}, "open": []}
