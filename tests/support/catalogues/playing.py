"""Ask a running catalogue's agent for its tasks, and have it play them."""

import json

from tests.support.project import request

# An environment of verifiers with three seats, whose tasks never end.
DUEL = """
    import itertools
    import verifiers.v1 as vf

    __all__ = ["Duels", "Duel"]

    class Seats(vf.EnvConfig):
        first: vf.AgentConfig = vf.AgentConfig()
        second: vf.AgentConfig = vf.AgentConfig()
        crowd: vf.AgentConfig = vf.AgentConfig()

    class Duel(vf.Env[Seats]):
        async def setup(self, agents):
            agents.crowd.trainable = False

        async def run(self, task, agents):
            async with agents.first.interaction(task) as first, agents.second.interaction(task) as second:
                await first.turn("say red")
                await second.turn("say blue")
                await agents.crowd.run(vf.Task(vf.TaskData(prompt="cheer")))
                await first.turn("say green")
            first.trace.record_reward("payoff", 1)
            second.trace.record_reward("payoff", -1)

    class Duels(vf.Taskset[vf.Task, vf.TasksetConfig]):
        INFINITE = True

        def load(self):
            return (vf.Task(vf.TaskData(description=str(n))) for n in itertools.count())
"""


def mock(**fields):
    return {"responses_api_models": {"mock_model": fields}}


def tasks_of(running, key, split="validation"):
    reply = request(f"{running.url(key)}/generated_tasks/{split}")
    assert reply.status == 200, reply.text
    return {row["task_name"]: row for row in map(json.loads, reply.text.splitlines())}


def play(running, key, row, query="", **options):
    return request(f"{running.url(key)}/run{query}", row, **{"timeout": 200} | options).json
