"""A training run under faults. A reward has a part from the session, one from the answer and one from a judge."""

import collections
import contextlib

import pytest

from tests.faults.storm import UPSTREAM_FAULTS, Disk, Storm
from tests.support.project import request, wait_for
from tests.support.training import COLOURS, lines, start_training, write_task

CODE = """
    from pydantic import BaseModel
    from ng_core import Environment, EnvironmentConfig, ModelRef, tool

    class Task(BaseModel):
        n: int
        colour: str

    class Config(EnvironmentConfig):
        judge: ModelRef

    class Look(Environment[Task]):
        config: Config
        looks = 0

        @tool
        async def look(self):
            self.looks += 1
            return self.task.colour

        async def verify(self, response):
            judged = await self.ask_model(self.config.judge, {"input": str(self.task.n)})
            is_right = response.final_text.strip() == self.task.colour
            return 4 * int(judged.final_text or -1) + 2 * bool(self.looks) + is_right
"""
TASKS, GROUPS, GROUP_SIZE = 12, 4, 4
KEYS = ["model", "trainer", "env", "agent", "judge"]


def right_reward(row):
    output = row["response"]["output"]
    looked = any(item["type"] == "function_call_output" and item["output"] in COLOURS for item in output)
    said = [item["content"][0]["text"].strip() for item in output if item["type"] == "message"]
    return 4 * row["_ng_task_index"] + 2 * looked + (said[-1:] == [row["colour"]])


@pytest.mark.parametrize(
    ("killed", "frozen", "steps_between"),
    [
        pytest.param(KEYS[:4], ["env"], 1, marks=pytest.mark.faults, id="short"),
        pytest.param(KEYS * 2, KEYS[:2], 6, marks=[pytest.mark.soak, pytest.mark.timeout(0)], id="long"),
    ],
)
def test_a_training_run(project, upstream, guesser, killed, frozen, steps_between):
    sizes = {"groups_per_step": GROUPS, "group_size": GROUP_SIZE, "max_steps": 10**6}
    config = write_task(project, guesser, tools=True, save_every=2, save_episodes="all", **sizes)
    config["env"]["resources_servers"]["colours"] |= {"judge": "judge", "session_lease": 4}
    config["model"]["responses_api_models"]["transformers_model"]["trace_lease"] = 4
    config["agent"]["responses_api_agents"]["simple_agent"]["datasets"].pop()
    config["judge"] = {"responses_api_models": upstream.model(api="chat", timeout=2, max_retries=1)}
    upstream.models = ["hosted"]
    project.write("env.py", CODE)
    project.write("train.jsonl", [{"prompt": "guess", "n": n, "colour": COLOURS[n % 3]} for n in range(TASKS)])

    with Disk(project.folder / "run", 64) as disk:
        config |= {"unresponsive_timeout": 8, "max_restarts": 1000, "max_attempts": 20}
        storm = Storm(
            running := project.start_mesh(config), upstream, lambda body: {"content": body["messages"][0]["content"]}
        )
        url = running.url("trainer")

        def ask():
            with contextlib.suppress(ConnectionError):  # On a loaded machine the launcher may take it for frozen.
                return request(f"{url}/status", timeout=200).json

        def status():
            found = wait_for(ask)
            assert found["state"] != "failed", running.output
            return found

        def steps(count):
            goal = status()["step"] + count
            wait_for(lambda: status()["step"] >= goal, 200)

        def while_paused(look):
            request(f"{url}/pause", {})
            wait_for(lambda: status()["state"] == "paused")
            found = look()
            request(f"{url}/resume", {})
            return found

        steps(4)
        idle = while_paused(storm.footprint)
        faults = [(storm.kill, key) for key in killed] + [(storm.freeze, key) for key in frozen]
        faults += [(fault, key) for fault in (storm.stall, storm.reset) for key in ("model", "env", "agent")]
        faults += [(storm.upstream, how) for how in UPSTREAM_FAULTS]
        storm.random.shuffle(faults)
        for fault in faults:
            storm.strike(*fault)
            steps(steps_between)
        assert storm.upstream_served() == set(UPSTREAM_FAULTS)
        while_paused(lambda: storm.assert_idle_as(idle))

        # Room for a model's small files, so that it is mostly a library that meets the end.
        with disk.full(spare=2**15):
            ending = wait_for(lambda: (found := wait_for(ask))["state"] == "failed" and found)
            assert "No space left on device" in ending["error"]["message"]
        running.process.terminate()
        assert "Traceback" not in running.ends_with(0).output
        epochs = ending["step"] * GROUPS // TASKS + 1
        last = epochs * TASKS // GROUPS
        assert "resuming from" in start_training(project, f"+max_steps={last}").ends_with(0).output

        metrics = lines(disk.folder / "metrics.jsonl")
        assert [row["step"] for row in metrics] == [*range(1, last + 1)]
        # The sampler had the trainer's weights at every step.
        assert all(row["logprob_abs_diff"] < 1e-3 and not row["failed"] for row in metrics)
        rows = [row for step in range(1, last + 1) for row in lines(disk.folder / f"episodes/step_{step}.jsonl")]
        trained_on = [(row["reward"], row["episode"]["trajectories"][0]["reward"]) for row in rows]
        assert trained_on == [(right_reward(row),) * 2 for row in rows]
        assert {reward % 4 for reward, _ in trained_on} >= {2, 3}
        counts = collections.Counter((row["_ng_task_index"], row["_ng_rollout_index"]) for row in rows)
        assert counts == {(task, index): epochs for task in range(TASKS) for index in range(GROUP_SIZE)}
        print(f"{last} steps, {len(rows)} rollouts; faults: {dict(storm.struck)}")
