"""A run on two ranks and two launched engines, which are killed and frozen at seeded moments."""

import collections
import contextlib
import random
import re
import time

import psutil
import pytest

from tests.faults.engines import engines_under, running_under, stand_in_fields
from tests.faults.storm import SEED
from tests.support.models import Reference, engine_fields
from tests.support.project import alive, request, wait_for
from tests.support.training import lines, step_rows, write_task

GROUPS, GROUP_SIZE = 3, 4
PARTS = ("front end", "scheduler", "rank")
KILLS = [(psutil.Process.kill, part) for part in PARTS]
FREEZES = [(psutil.Process.suspend, part) for part in PARTS]
LONG = [pytest.mark.soak, pytest.mark.timeout(0)]
REAL = [pytest.mark.slow, pytest.mark.timeout(3000)]


def real_fields(project):
    fields = engine_fields("sglang")
    return fields | {"engine_args": [*fields["engine_args"], "--context-length", "256"]}


@pytest.mark.parametrize(
    ("launch", "weight_sync", "faults"),
    [
        pytest.param(stand_in_fields, "folder", KILLS, marks=pytest.mark.faults, id="short"),
        pytest.param(stand_in_fields, "folder", KILLS * 4 + FREEZES, marks=LONG, id="long, through files"),
        pytest.param(stand_in_fields, "broadcast", KILLS * 4 + FREEZES, marks=LONG, id="long, by broadcast"),
        pytest.param(real_fields, "broadcast", [*KILLS[1:], *FREEZES[:2]], marks=REAL, id="the real SGLang"),
    ],
)
def test_a_training_run(project, guesser, launch, weight_sync, faults):
    def steps(count):
        goal = len(step_rows(project)) + count
        wait_for(lambda: len(step_rows(project)) >= goal or time.sleep(0.1) or status()["state"] == "failed", 600)
        assert status()["state"] != "failed", running.output

    def status():
        def ask():
            with contextlib.suppress(ConnectionError):
                return request(f"{url}/status", timeout=200).json

        return wait_for(ask, 200)

    def both(find):
        return wait_for(lambda: len(found := find()) == 2 and found, 600)

    def choose(part):
        if part == "rank":
            return chance.choice(both(lambda: running_under(running, "trainer_server.distributed.rank")))
        engine = chance.choice(both(lambda: engines_under(running)))
        return engine.front_end if part == "front end" else engine.scheduler

    engine = ("sglang_model", launch(project) | {"engines": 2})
    sizes = {"groups_per_step": GROUPS, "group_size": GROUP_SIZE, "max_steps": 10**6, "micro_batch_tokens": 16}
    # With the entropy term, the weights move at every step, so that old ones show.
    fields = {"ranks": 2, "weight_sync": weight_sync, "entropy_coefficient": 0.3, "save_every": 2}
    config = write_task(project, guesser, engine=engine, save_episodes="all", **sizes, **fields)
    config["agent"]["responses_api_agents"]["simple_agent"]["datasets"].pop()
    running = project.start_mesh(config | {"max_restarts": 1000})
    url, chance = running.url("trainer"), random.Random(SEED)
    steps(3)
    for strike, part in chance.sample(faults, len(faults)):
        victim = choose(part)
        steps(1)
        time.sleep(chance.random() * min(row["step_seconds"] for row in step_rows(project)))
        struck_at = time.monotonic()
        # After three quick deaths of an engine, its server starts afresh with both.
        victim = victim if alive([victim]) else choose(part)
        strike(victim)
        wait_for(lambda: not alive([victim]), 120)  # noqa: B023
        print(f"{strike.__name__} {part}: gone after {time.monotonic() - struck_at:.0f} s", flush=True)
        steps(3)
    request(f"{url}/stop", {})
    wait_for(lambda: status()["state"] == "stopped", 600)
    everything = running.descendants()
    running.process.terminate()
    running.ends_with(0)
    wait_for(lambda: not alive(everything))

    assert len(re.findall("resuming from", running.stderr)) == sum(part == "rank" for _, part in faults)
    metrics = lines(project.folder / "run/metrics.jsonl")
    assert [row["step"] for row in metrics] == [*range(1, len(metrics) + 1)]
    assert [row for row in metrics if row["failed"] or row["logprob_abs_diff"] > 1e-4] == []
    trained_on = collections.Counter()
    for step in range(1, len(metrics) + 1):
        rows = lines(project.folder / f"run/episodes/step_{step}.jsonl")
        assert len(rows) == GROUPS * GROUP_SIZE
        for row in rows:
            [trajectory] = row["episode"]["trajectories"]
            [sequence] = trajectory["payload"]["sequences"]
            start = sequence["turns"][0]["start"]
            said = "".join(part["text"] for item in row["response"]["output"] for part in item.get("content", ()))
            assert row["reward"] == trajectory["reward"] == (said.strip() == row["colour"])
            assert set(sequence["versions"][start:]) == {step - 1}
            trained_on[row["_ng_task_index"], row["_ng_rollout_index"]] += 1
    assert max(trained_on.values()) - min(trained_on.values()) <= 1
    # The check of the log-probs means something: a restarted engine's own weights would not pass it.
    first = Reference(guesser).logprobs(sequence["ids"][:start], sequence["ids"][start:], 1)
    assert first != pytest.approx(sequence["logprobs"][start:], abs=1e-2)
    print(f"{len(metrics)} steps")
