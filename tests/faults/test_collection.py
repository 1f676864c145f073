"""A collection under faults. Each row has a reward of its own, which a lost session or a swapped result would miss."""

import contextlib
import json
import os
import re

import pytest

from tests.faults.storm import UPSTREAM_FAULTS, Disk, Storm
from tests.support.project import gauge, mesh, wait_for
from tests.support.sandboxes import BASE, in_docker, require, sandbox_block
from tests.support.training import lines

# The model passes the row's number to `add` and then repeats the total. No fault can make these environments raise.
CODE = """
    import asyncio, json, os, urllib.error, urllib.request
    from pydantic import BaseModel
    from ng_core import Environment, tool
    from resources_servers.hosting.sandbox_client import Sandbox, SandboxedConfig
    from resources_servers.hosting.sandbox_wire import Spec

    class Task(BaseModel):
        n: int
        gate: int

    class Sum(Environment[Task]):
        total = 0

        @tool
        async def add(self, amount: int):
            await self.keep(amount)
            if self.task.n % 3 == 1:
                await self.gate()
            return str(await self.kept())

        async def gate(self):
            while not os.path.exists(f"gate_{self.task.gate}"):
                await asyncio.sleep(0.05)

        async def keep(self, amount):
            self.total += amount

        async def verify(self, response):
            await self.gate()
            return self.task.n + await self.kept() if response.final_text == str(self.task.n) else -1

        async def kept(self):
            return self.total

    class SumInAFile(Sum):
        config: SandboxedConfig

        async def setup(self):
            self.box = Sandbox(self, self.config, None)
            await self.box.open(Spec())

        async def keep(self, amount):
            await self.box.run(f"echo {amount} >> /tmp/sum")

        async def kept(self):
            return sum(map(int, (await self.box.run("cat /tmp/sum 2>/dev/null")).output.split()))

        async def close(self):
            await self.box.close()

    def careless(task, base_url):
        "It makes up an answer when the model server refuses."
        body = json.dumps({"messages": [{"role": "user", "content": str(task["n"])}]}).encode()
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            with direct.open(base_url + "/chat/completions", body) as reply:
                return json.load(reply)["choices"][0]["message"]["content"]
        except urllib.error.HTTPError:
            return "no idea"
"""
OUTPUT = "disk/out.jsonl"
CAUSES = {"connection_lost", "state_lost", "upstream_unavailable", "upstream_bad_reply", "agent_error"}


class Collection:
    """The rows come in stretches, each behind a gate, so that no fault finds the mesh idle.

    A third of them wait for their gate in the tool, a third in the last model call and a third in the verifier.
    """

    def __init__(self, project, upstream, rollouts, parallel, env, **more):
        self.project, self.rollouts, self.parallel, self.doomed = project, rollouts, parallel, {rollouts // 2}
        project.write("sums.py", CODE)
        function = {"function": "sums.py:careless", "model_server": "model", "resources_server": "env"}
        config = mesh(
            upstream.model(api="chat", timeout=2, max_retries=1, trace_lease=4),
            {"sum": {"session_lease": 4, **env}},
            careless={"responses_api_agents": {"python_agent": function}},
            **more,
        )
        limits = ("+unresponsive_timeout=4", "+max_restarts=1000", "+output_dir=disk")
        self.running = project.start_mesh(config, *limits)
        self.storm = Storm(self.running, upstream, self._answer)

    def endure(self, faults):
        """The first stretch is calm and sets the idle level. In the last ones nothing is restarted, so leaks stay."""
        storm, project = self.storm, self.project
        storm.random.shuffle(faults)
        faults += [(storm.reset, key) for key in ("model", "env")] + [(self.kill_collector,)]
        stretch = self.rollouts // (len(faults) + 2)
        gates = self._gates = [min(n // stretch, len(faults) + 1) for n in range(self.rollouts)]
        rows = [{"prompt": str(n), "n": n, "gate": gate, "agent_ref": agent_of(n)} for n, gate in enumerate(gates, 1)]
        project.write("in.jsonl", rows)
        (project.folder / "gate_0").touch()
        self.start(f"+limit={stretch}").ends_with(0)
        idle = storm.footprint()

        self.start()
        for gate, fault in enumerate(faults, 1):
            (project.folder / f"gate_{gate}").touch()
            self.wait_until_through(int((gate + storm.random.random() / 2) * stretch))
            # Rollouts go on with what they had, before the upstream's timeout makes them start over.
            storm.meanwhile = (project.folder / f"gate_{gate + 1}").touch
            storm.strike(*fault)
        (project.folder / f"gate_{len(faults) + 1}").touch()
        self.collector.ends_with(1)
        failures = self.check()
        assert self.doomed <= failures.keys()
        print(f"{self.rollouts} rollouts, {len(failures)} failed; faults: {dict(storm.struck)}")

        self.doomed, served = set(), storm.upstream_served()
        assert served == {fault[1] for fault in faults if fault[0] == storm.upstream}
        self.start().ends_with(0)
        assert self.check() == {}
        return idle

    def start(self, *arguments):
        # Before a resumed run mends them.
        for failure in lines(self.project.folder / "disk/out_failures.jsonl"):
            assert "reward" not in failure
            assert failure["error"]["type"] in CAUSES and failure["error"]["server"], failure
        arguments += (f"+output_jsonl_fpath={OUTPUT}", f"+num_samples_in_parallel={self.parallel}", "+max_attempts=3")
        self.collector = self.project.start_collector(*arguments, "+max_consecutive_failures=9999", via=self.running)
        return self.collector

    def kill_collector(self):
        wait_for(lambda: gauge(self.running.url("agent"), "requests_in_flight"))
        self.collector.process.kill()
        self.collector.ends_with(-9)
        self.start()

    def fill_disk(self, disk):
        with disk.full():
            # The second one starts on a disk that is full already.
            for start in (lambda: self.collector, self.start):
                assert "No space left on device\nThe same command resumes" in start().ends_with(1).stderr
        self.start()

    def wait_until_through(self, count):
        def through():
            assert self.collector.process.poll() is None, self.collector.output
            with contextlib.suppress(FileNotFoundError):
                counts = json.loads((self.project.folder / "disk/out_metrics.json").read_text())
                return counts["scored"] + counts["failed"] >= count

        wait_for(through, 200)

    def check(self):
        """Each rollout is there once, with its own reward or as a failure. Returns the causes."""
        with (self.project.folder / OUTPUT).open() as file:
            scored = [(r["_ng_task_index"] + 1, r["n"], r["reward"]) for r in map(json.loads, file)]
        assert [row for row in scored if row[1:] != (row[0], right_reward(row[0]))] == []
        failures = self.project.records("disk/out_failures.jsonl")
        assert sorted([row[0] for row in scored] + [f["line"] for f in failures]) == [*range(1, self.rollouts + 1)]
        metrics = json.loads((self.project.folder / "disk/out_metrics.json").read_text())
        assert (metrics["scored"], metrics["failed"]) == (len(scored), len(failures))
        assert metrics["mean_reward"] == pytest.approx(sum(row[2] for row in scored) / len(scored))
        # The careless agent's own code raises when its connection breaks.
        assert not re.search(r"^(?!\[careless\]).*Traceback", self.running.output, re.MULTILINE), self.running.output
        return {failure["line"]: failure["error"] for failure in failures}

    def _answer(self, request):
        n, last = int(request["messages"][0]["content"]), request["messages"][-1]
        if n in self.doomed:
            return None
        if last["role"] == "tool" or not request.get("tools"):
            if n % 3 == 2:
                wait_for((self.project.folder / f"gate_{self._gates[n - 1]}").exists, 600)
            return {"content": last["content"]}
        call = {"name": "add", "arguments": json.dumps({"amount": n})}
        return {"tool_calls": [{"id": "1", "type": "function", "function": call}]}


def agent_of(n):
    return "agent" if n % 16 else "careless"


def right_reward(n):
    return 2 * n if agent_of(n) == "agent" else n


SOAK = (int(os.environ.get("SOAK_ROLLOUTS", 100_000)), int(os.environ.get("SOAK_KILLS", 50)), 256)


@pytest.mark.parametrize(
    ("rollouts", "kills", "parallel"),
    [
        pytest.param(1500, 4, 32, marks=pytest.mark.faults, id="short"),
        pytest.param(*SOAK, marks=[pytest.mark.soak, pytest.mark.timeout(0)], id="long"),
    ],
)
def test_a_collection(project, upstream, rollouts, kills, parallel):
    with Disk(project.folder / "disk", 8 + rollouts // 400) as disk:
        run = Collection(project, upstream, rollouts, parallel, {"entrypoint": "sums.py:Sum"})
        storm, keys = run.storm, ["env", "model", "agent", "careless"]
        faults = [(storm.kill, keys[n % 4]) for n in range(kills)]
        for _ in range(1 + kills // 50):
            faults += [(fault, key) for fault in (storm.stall, storm.reset) for key in keys[:3]]
            faults += [(storm.upstream, how) for how in UPSTREAM_FAULTS]
            faults += [(storm.freeze, storm.random.choice(keys[:3])), (run.kill_collector,), (run.fill_disk, disk)]
        storm.assert_idle_as(run.endure(faults))
        assert storm.struck["kill"] == kills
        assert not kills or any("session is gone" in log.read_text() for log in project.folder.glob("*.err"))
        assert storm.struck.keys() >= {"freeze", "stall", "reset", "upstream", "kill_collector", "fill_disk"}


@pytest.mark.parametrize(
    ("rollouts", "victims"),
    [
        pytest.param(14, ["sandbox", "env"], marks=pytest.mark.docker, id="short"),
        pytest.param(48, ["sandbox", "env", "agent"] * 2, marks=pytest.mark.soak, id="long"),
    ],
)
def test_a_collection_in_containers(project, upstream, rollouts, victims):
    require("docker")
    with Disk(project.folder / "disk", 8):
        env, sandbox = {"entrypoint": "sums.py:SumInAFile", "sandbox_server": "sandbox"}, {"default_image": BASE}
        run = Collection(
            project, upstream, rollouts, 3, env, sandbox=sandbox_block(provider="docker", lease=3, **sandbox)
        )
        storm, owners = run.storm, set()

        def kill(key):
            owners.add(pid := run.running.instance("sandbox")["pid"])
            wait_for(lambda: in_docker(pid))
            storm.kill(key)

        idle = run.endure([(kill, key) for key in victims])
        owners.add(run.running.instance("sandbox")["pid"])
        wait_for(lambda: not any(map(in_docker, owners)))
        storm.assert_idle_as(idle)
