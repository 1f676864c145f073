"""A right answer scores 1 however busy the machine is."""

import asyncio
import contextlib
import math
import os
import subprocess
import sys

import pytest

from resources_servers.sandbox.admission import Admission
from tests.support.sandboxes import require


def busy_tasks(project, count, cpu_seconds, limit):
    work = f"python3 -Sc 'import time\nwhile time.process_time() < {cpu_seconds}: pass'"
    for number in range(count):
        project.write(f"tasks/{number}/task.toml", f"[verifier]\ntimeout_sec = {limit}")
        project.write(f"tasks/{number}/instruction.md", "Wait.")
        project.write(f"tasks/{number}/tests/test.sh", f"{work}; echo 1 > /logs/verifier/reward.txt")
    sandbox = {"provider": "bubblewrap", "max_containers": count}
    project.write("mesh.yaml", {"config_paths": ["configs/check_tasks.yaml"], "sandbox": sandbox})


@pytest.fixture
def one_cpu():
    """What the test starts inherits it."""
    require("bubblewrap")
    usable = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {max(usable)})
    yield
    os.sched_setaffinity(0, usable)


@pytest.mark.slow
def test_twelve_right_answers_at_once_on_one_cpu(project, one_cpu):
    busy_tasks(project, 12, cpu_seconds=0.25, limit=1.5)
    project.collect("+input_jsonl_fpath=tasks", "+terminal_bench.test_command=null")
    project.assert_each_scored_once(12)


@pytest.mark.slow
def test_a_right_answer_beside_other_programs_that_fill_the_cpu(project, one_cpu):
    busy_tasks(project, 1, cpu_seconds=0.4, limit=1.2)
    running = project.start("ng_run", "+config_paths=[mesh.yaml]", "+head_server.port=0").ready()
    with contextlib.ExitStack() as hogs:
        for _ in range(5):
            # In sessions of their own, as the sandbox is, because the scheduler may share the CPU out by session.
            hog = subprocess.Popen([sys.executable, "-Sc", "while True: pass"], start_new_session=True)
            hogs.enter_context(hog)
            hogs.callback(hog.kill)
        project.collect("+input_jsonl_fpath=tasks", via=running)
    project.assert_each_scored_once(1)


def test_commands_are_admitted_in_order_and_within_the_cpus():
    async def run():
        admission, running, seen = Admission(2), set(), []

        async def command(name, cpus):
            async with admission.of(cpus):
                running.add(name)
                await asyncio.sleep(0.01)
                seen.append("".join(sorted(running)))
                await asyncio.sleep(0.01)
                running.remove(name)

        wanted = {"a": 1, "b": 1, "c": math.inf, "d": 1, "x": 2, "e": 0.5}
        tasks = {name: asyncio.create_task(command(name, cpus)) for name, cpus in wanted.items()}
        await asyncio.sleep(0)
        tasks["x"].cancel()
        await asyncio.wait(tasks.values())
        return seen

    assert asyncio.run(run()) == ["ab", "ab", "c", "de", "de"]
