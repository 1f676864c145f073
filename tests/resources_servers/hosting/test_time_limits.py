import asyncio
import json
import sqlite3
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import rollmesh
from ng_core import Environment, tool

RUNAWAY = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n) SELECT count(*) FROM n"
RELEASE = threading.Event()


class Slow(Environment):
    def setup(self):
        self.databases = {"shop": sqlite3.connect(":memory:")} if getattr(self.task, "database", True) else {}

    @tool(timeout=0.2)
    def query(self, sql: str):
        try:
            return self.databases["shop"].execute(sql).fetchall()
        except Exception as error:
            return f"error: {error}"

    @tool(timeout=0.2)
    def spin(self):
        while True:
            pass

    @tool(timeout=0.2)
    def poll(self):
        while True:
            time.sleep(0.01)

    @tool(timeout=0.2)
    def sleep(self):
        time.sleep(2)

    @tool(timeout=0.4)
    def compute(self):
        due = time.thread_time() + 0.15
        while time.thread_time() < due:
            sum(range(10_000))
        return ["done"]

    @tool(timeout=0.2)
    async def wait(self):
        await asyncio.Event().wait()

    @tool(timeout=0.2)
    def block(self):
        RELEASE.wait()
        self.went_on = True

    @tool(timeout=5)
    def crash(self):
        raise TimeoutError("its own")

    def verify(self, response):
        return 1


def results(*calls, **task):
    replies = [*({"tool_calls": [{"name": name, "arguments": arguments}]} for name, arguments in calls), "Done."]
    played = rollmesh.rehearse(Slow, task=task, replies=replies)
    return played, [json.loads(item.output) for item in played.response.output if item.output]


@pytest.mark.parametrize(
    "overrun", [("query", {"sql": RUNAWAY}), *((n, {}) for n in ("spin", "poll", "sleep", "wait"))]
)
def test_an_overrun_is_told_to_the_model_and_the_rollouts_database_still_works(overrun):
    played, (stopped, later) = results(overrun, ("query", {"sql": "SELECT 1"}))
    assert stopped == {"error": f"{overrun[0]} ran past its time limit of 0.2 s, and was stopped"}
    assert (later, played.reward) == ([[1]], 1)


def test_a_call_that_native_code_holds_is_left_behind_and_does_no_more():
    before = set(threading.enumerate())
    try:
        played, [stopped] = results(("block", {}), database=False)
    finally:
        RELEASE.set()
    for thread in set(threading.enumerate()) - before:
        thread.join(10)
    assert "time limit" in stopped["error"]
    assert (played.reward, hasattr(played.environment, "went_on")) == (1, False)


def test_other_rollouts_work_is_not_held_against_a_call():
    with ThreadPoolExecutor(8) as rollouts:
        outcomes = list(rollouts.map(lambda _: results(("compute", {}))[1], range(8)))
    assert outcomes == [[["done"]]] * 8


def test_a_bug_in_a_tool_with_a_limit_still_fails_the_rollout():
    with pytest.raises(rollmesh.MeshError, match="crash raised TimeoutError"):
        results(("crash", {}))


def test_a_limit_that_could_never_be_reached_or_is_no_number_is_refused():
    with pytest.raises(rollmesh.UsageError, match="'crash', 5 s, must be less than the server's timeout"):
        rollmesh.rehearse(Slow, task={}, replies=["Done."], config={"timeout": 2})
    with pytest.raises(rollmesh.UsageError, match="positive number"):
        tool(timeout=0)
    with pytest.raises(rollmesh.UsageError, match=r"timeout=5"):
        tool(5)
