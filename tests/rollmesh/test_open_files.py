"""Commands under a low limit of open files."""

import resource
import shutil

import psutil
import pytest

from tests.support.project import CALL_WEATHER, mesh, request, wait_for

pytestmark = pytest.mark.skipif(not shutil.which("prlimit"), reason="needs util-linux's prlimit")
SLOW = {"mock_model": {"replies": [CALL_WEATHER, "Cold."], "delay": 0.2}}
COLLECT = ("+input_jsonl_fpath=in.jsonl", "+output_jsonl_fpath=out.jsonl")


def limited(project, limits, program, *arguments):
    return project.start(shutil.which("prlimit"), f"--nofile={limits}", project.bin / program, *arguments)


def test_a_soft_limit_is_raised_for_the_servers(project):
    project.write("mesh.yaml", mesh())
    running = limited(project, "128:2048", "ng_run", "+config_paths=[mesh.yaml]", "+head_server.port=0").ready()
    assert psutil.Process(running.instance("agent")["pid"]).rlimit(resource.RLIMIT_NOFILE) == (2048, 2048)


def test_under_a_hard_limit_the_collector_runs_fewer_at_once_and_says_why(project):
    project.write("mesh.yaml", mesh(SLOW))
    project.prompts(256)
    collector = limited(
        project, "256:256", "ng_collect_rollouts", "+config_paths=[mesh.yaml]", "+max_attempts=1", *COLLECT
    )
    collector.ends_with(0)
    assert "256 open files allows 64 rollouts at once; for 256, raise `ulimit -Hn` to 640" in collector.stderr
    project.assert_each_scored_once(256)


def test_a_server_short_of_files_refuses_with_its_reason_and_our_client_waits(project):
    project.write(
        "gate.py",
        """
        import asyncio, os
        from ng_core import Environment

        class Gate(Environment):
            async def verify(self, response):
                while not os.path.exists("open"):
                    await asyncio.sleep(0.05)
                return 1
        """,
    )
    project.write("mesh.yaml", mesh({"mock_model": {}}, {"gate": {"entrypoint": "gate.py"}}))
    running = limited(project, "128:128", "ng_run", "+config_paths=[mesh.yaml]", "+head_server.port=0").ready()
    project.prompts(64)
    collector = project.start("ng_collect_rollouts", f"+head_server.url={running.head}", *COLLECT)
    wait_for(lambda: "128 open files" in running.stderr)
    refusal = request(f"{running.url('agent')}/run", {})
    assert (refusal.status, refusal.headers["retry-after"]) == (429, "1")
    assert "ulimit -n" in refusal.json["error"]["message"]
    project.write("open", "")
    collector.ends_with(0)
    project.assert_each_scored_once(64)
