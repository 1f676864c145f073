"""Hostile answers and lost workers, with real processes."""

import asyncio
import os
import subprocess
import sys

import psutil
import pytest
import uvloop

from ng_core import Response
from ng_core.protocol.errors import MeshError
from resources_servers.library_judge_math import pool
from resources_servers.library_judge_math.app import LibraryJudgeMath, MathConfig, Task

TOWER = r"\boxed{8^{8^{8^{8}}}}"
EASY = r"\boxed{\sqrt{4}}"


def run(scenario, **fields):
    config = MathConfig(**{"num_processes": 1} | fields)

    async def main():
        async with LibraryJudgeMath.lifespan(config) as shared:

            async def grade(reply, gold="2"):
                environment = LibraryJudgeMath()
                environment.config, environment.shared, environment.task = config, shared, Task(expected_answer=gold)
                return (await environment.verify(Response(output=[{"content": reply}]))).reward

            await asyncio.wait_for(scenario(grade), 60)

    uvloop.run(main())
    assert not workers()


def workers():
    return [child for child in psutil.Process().children() if pool._COMMAND[-1] in child.cmdline()]


async def busy(grade):
    """A task that the only worker is stuck on."""
    assert await grade(EASY) == 1
    task = asyncio.create_task(grade(TOWER))
    await asyncio.sleep(0.1)
    return task


def test_more_towers_than_workers_then_an_easy_row():
    async def scenario(grade):
        replies = [TOWER, TOWER, TOWER, r"\boxed{2^{2^{40}}}", r"\boxed{" + "(" * 400 + "3" + ")" * 400 + "}", EASY]
        assert await asyncio.gather(*map(grade, replies)) == [0, 0, 0, 0, 0, 1]

    run(scenario, num_processes=2, grading_timeout=0.4)


def test_a_gold_that_hangs_is_a_failure_even_without_an_answer():
    async def scenario(grade):
        with pytest.raises(MeshError, match="grading_timeout") as raised:
            await grade("", gold=TOWER)
        assert raised.value.type == "unreadable_gold"

    run(scenario, grading_timeout=0.3)


def test_a_worker_killed_from_outside_is_a_retryable_failure():
    async def scenario(grade):
        task = await busy(grade)
        workers()[0].kill()
        with pytest.raises(MeshError, match="signal 9") as raised:
            await task
        assert raised.value.retryable
        assert await grade(EASY) == 1

    run(scenario)


def test_cancelling_kills_the_work_and_keeps_the_pool():
    async def scenario(grade):
        starting = asyncio.create_task(grade(EASY))
        await asyncio.sleep(0.01)
        starting.cancel()
        task = await busy(grade)
        (stuck,) = workers()
        queued = asyncio.create_task(grade(TOWER))
        await asyncio.sleep(0)
        queued.cancel()
        task.cancel()
        assert await grade(EASY) == 1
        assert not stuck.is_running()

    run(scenario, grading_timeout=100)


def test_time_without_the_cpu_never_makes_a_zero(monkeypatch):
    async def scenario(grade):
        assert await grade(EASY) == 1
        (worker,) = workers()
        assert os.getpgid(worker.pid) == os.getpgrp()
        worker.suspend()
        asyncio.get_running_loop().call_later(0.8, worker.resume)
        assert await grade(EASY) == 1

        monkeypatch.setattr(pool, "_WALL_SECONDS", 0.1)
        monkeypatch.setattr(pool, "_WALL_FACTOR", 0)
        worker.suspend()
        with pytest.raises(MeshError, match="stopped answering") as raised:
            await grade(EASY)
        assert raised.value.retryable

    run(scenario, grading_timeout=0.4)


@pytest.mark.slow
def test_right_answers_score_1_on_a_core_that_others_keep_busy():
    core = {min(os.sched_getaffinity(0))}

    async def scenario(grade):
        assert await grade(EASY) == 1
        spin = [sys.executable, "-S", "-c", "import time\nwhile time.process_time() < 2: pass"]
        hogs = [psutil.Popen(spin) for _ in range(4)]
        try:
            for process in [*workers(), *hogs]:
                process.cpu_affinity(core)
            answers = [grade(rf"\boxed{{(x+{n})^2}}", gold=f"x^2+{2 * n}x+{n * n}") for n in range(1, 13)]
            assert await asyncio.gather(*answers) == [1] * 12
        finally:
            for hog in hogs:
                hog.kill()
                hog.wait()

    run(scenario, grading_timeout=0.5)


@pytest.mark.parametrize("command", [("/no/such/python",), (sys.executable, "-c", "raise SystemExit(3)")])
def test_a_worker_that_cannot_start_is_a_retryable_failure(monkeypatch, command):
    async def scenario(grade):
        assert await grade("2") == 1
        for _ in range(2):
            with pytest.raises(MeshError) as raised:
                await grade(EASY)
            assert raised.value.retryable

    monkeypatch.setattr(pool, "_COMMAND", command)
    run(scenario)


def test_a_worker_ignores_the_working_folder_and_exits_at_end_of_input(tmp_path):
    (tmp_path / "resources_servers").mkdir()
    (tmp_path / "resources_servers/__init__.py").write_text("raise SystemExit('shadowed')")
    done = subprocess.run(pool._COMMAND, cwd=tmp_path, input='["2", ["1+1"], 5]\n', capture_output=True, text=True)
    assert (done.returncode, done.stdout.split()) == (0, ["ready", "read", "equal"])


def test_no_numeral_reaches_eval():
    script = (
        "from resources_servers.library_judge_math.worker import main, os, sympy_parser\n"
        "sympy_parser.eval_expr = lambda *_: os._exit(9); main()"
    )
    job = '["2", ["1.5 + 1E2", "f(3)", "4/2"], 5]\n'
    done = subprocess.run([sys.executable, "-c", script], input=job, capture_output=True, text=True)
    assert (done.returncode, done.stdout.split()) == (0, ["ready", "read", "equal"])
