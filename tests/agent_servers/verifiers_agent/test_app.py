"""The real verifiers, in an interpreter of its own."""

import json
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.support.catalogues import interpreter_with
from tests.support.catalogues.playing import DUEL, mock, play, tasks_of
from tests.support.project import REPOSITORY, free_port, request, wait_for

pytestmark = [pytest.mark.catalogues, pytest.mark.timeout(900)]

TRIALS = """
    import asyncio, contextlib, pathlib
    import verifiers.v1 as vf
    from verifiers.v1.judges.decision import DecisionJudge

    __all__ = ["Trials"]
    NAMES = '''plain bug nan skipped unrewarded slow command cloud decision judged_yes judged_down judged_long
        judged_cut outage overflow looping held'''.split()

    class Trial(vf.Task[vf.TaskData]):
        @vf.reward(weight=2)
        async def mark(self, trace, runtime):
            name = self.data.name
            with contextlib.suppress(Exception):
                if name == "command":
                    await runtime.run(["touch", str(pathlib.Path("ran").resolve())], {})
                elif name == "cloud":
                    vf.runtimes.make_runtime(vf.PrimeConfig())
                elif name == "decision":
                    await DecisionJudge().score(self.data, trace)
                elif name.startswith("judged"):
                    limit = {"max_tokens": 1} if name == "judged_cut" else {}
                    return float((await vf.Judge().complete(name, **limit)).text == "Yes indeed")
            if name == "bug":
                raise KeyError("oops")
            if name == "skipped":
                trace.rewards["other"] = None
            if name == "held":
                pathlib.Path("held").write_text(str(runtime.workdir))
            if name in ("slow", "held"):
                await asyncio.sleep(1000)
            return {"nan": float("nan"), "unrewarded": {}}.get(name, 0.25 if trace.last_reply else -1)

    class Trials(vf.Taskset[Trial, vf.TasksetConfig]):
        def load(self):
            for name in NAMES:
                limits = {"scoring": 0.1} if name == "slow" else {}
                yield Trial(vf.TaskData(name=name, prompt=name, timeout=limits), self.config.task)
"""
# verifiers' own runner has uv install what its harness imports. That is all here already.
UV = '#!/bin/sh\ncase "$*" in *--help*) echo --script;; "python find"*) echo PYTHON;; esac\n'
ADD = {
    "type": "function",
    "name": "increment_counter",
    "parameters": {"type": "object", "properties": {"count": {"type": "integer"}}},
}
GYM_ROWS = [
    {"responses_create_params": {"input": f"Count to {count}.", "tools": [ADD]}, "expected_count": count}
    for count in (3, 4, 6)
]
ADD_THREE = {"tool_calls": [{"name": "increment_counter", "arguments": {"count": 3}}]}
SCRIPTS = [
    {"when": "Count to 6", "replies": [ADD_THREE, ADD_THREE, "Done."]},
    {"when": "Count", "replies": [ADD_THREE, "Done."]},
    {"when": "outage", "replies": [{"error": "upstream_unavailable"}]},
    {"when": "overflow", "replies": [{"error": "context_length_exceeded"}]},
    {"when": "looping", "replies": [ADD_THREE]},
]
JUDGES_SCRIPTS = [
    {"when": "down", "replies": [{"error": "upstream_unavailable"}]},
    {"when": "long", "replies": [{"error": "context_length_exceeded"}]},
]
# One process loads them all, because importing verifiers takes seconds.
LOAD_EACH = """
import asyncio, json, sys
from agent_servers.verifiers_agent.config import VerifiersConfig
from agent_servers.verifiers_agent.environment import load
from ng_core.protocol.errors import MeshError, UsageError
for fields in json.loads(sys.argv[1]):
    try:
        loaded = load(VerifiersConfig(model_server="model", **fields))
        if fields["taskset"] == "duel.py":
            asyncio.run(loaded.play(loaded.tasks.entries[999].key, "http://127.0.0.1:0", {}))
        print(json.dumps(f"{len(loaded.tasks.entries)} tasks"))
    except (UsageError, MeshError) as error:
        print(json.dumps(str(error)))
"""


def agent(taskset, **fields):
    common = {"python": str(interpreter_with("verifiers")), "model_server": "model", "validation_fraction": 1}
    return {"responses_api_agents": {"verifiers_agent": common | {"taskset": taskset} | fields}}


@pytest.fixture(scope="module")
def gym_settings(module_project):
    dataset = module_project.write("gym.jsonl", GYM_ROWS)
    return {"dataset": str(dataset), "task": {"resources_url": f"http://127.0.0.1:{free_port()}"}}


@pytest.fixture(scope="module")
def running(module_project, gym_settings):
    module_project.env["HOME"] = str(module_project.folder)
    module_project.write("trials.py", TRIALS)
    port = int(gym_settings["task"]["resources_url"].rpartition(":")[2])
    config = {
        "model": mock(scripts=SCRIPTS),
        "judge": mock(replies=["Yes indeed"], scripts=JUDGES_SCRIPTS),
        "counter": {"resources_servers": {"example_counter": {"port": port}}},
        "gym": agent("nemo_gym", env={"taskset": gym_settings}),
        "trials": agent("trials.py", other_models={"judge": "judge"}, env={"agent": {"max_turns": 3}}),
    }
    return module_project.start_mesh(config)


@pytest.fixture(scope="module")
def trials(running):
    return tasks_of(running, "trials")


def test_a_taskset_with_tools_gives_the_rewards_of_verifiers_own_runner(running, module_project, gym_settings):
    rows = tasks_of(running, "gym")
    with ThreadPoolExecutor() as pool:
        played = dict(zip(rows, pool.map(lambda row: play(running, "gym", row), rows.values()), strict=True))
    python = interpreter_with("verifiers")
    module_project.write(".local/bin/uv", UV.replace("PYTHON", str(python))).chmod(0o755)
    seat = {"runtime": {"type": "subprocess"}, "harness": {"id": "null"}}
    settings = {
        "env": {"taskset": {"id": "nemo_gym", **gym_settings}, "agent": seat},
        "client": {"base_url": f"{running.url('model')}/v1", "api_key_var": "NONE"},
        "push": False,
    }
    module_project.write("theirs.json", json.dumps(settings))
    command = [python.with_name("vf-eval"), "@", "theirs.json", "--no-push", "--no-rich"]
    subprocess.run(command, cwd=module_project.folder, env=module_project.env, check=True)
    [saved] = module_project.folder.glob("outputs/*/traces.jsonl")
    traces = [json.loads(line)["traces"][0] for line in saved.read_text().splitlines()]
    theirs = {trace["task"]["data"]["name"]: trace["rewards"]["nemo_gym"]["score"] for trace in traces}
    assert {name: row.get("reward", row) for name, row in played.items()} == theirs
    assert theirs == {"gym:0": 1, "gym:1": 0, "gym:2": 1}
    assert played["gym:2"]["metrics"]["final_count"] == 6


@pytest.mark.parametrize(
    ("name", "reward", "termination"),
    [
        ("plain", 0.5, "completed"),
        ("judged_yes", 2, "completed"),
        ("looping", -2, "max_steps"),
    ],
)
def test_the_models_own_doing_is_scored(running, trials, name, reward, termination):
    played = play(running, "trials", trials[name])
    assert (played.get("reward", played), played["termination"]) == (reward, termination)
    assert "indeed" not in json.dumps(played["response"])


@pytest.mark.parametrize(
    ("name", "error", "words"),
    [
        ("bug", "environment_error", "oops"),
        ("nan", "no_score", "'mark'"),
        ("skipped", "no_score", "'other'"),
        ("unrewarded", "no_score", "no reward"),
        ("slow", "timeout", "scoring"),
        ("outage", "environment_error", "upstream_unavailable"),
        ("overflow", "context_length_exceeded", "scripted"),
        # The task catches each of these, and gives a reward.
        ("command", "bad_config", "allow_host_commands"),
        ("cloud", "bad_config", "'prime' is not on this machine"),
        ("decision", "bad_config", "not a server of ours"),
        ("judged_down", "upstream_unavailable", "scripted"),
        ("judged_long", "request_too_long", "'judge'"),
        ("judged_cut", "judge_cut_off", "'judge'"),
    ],
)
def test_anything_else_is_a_failure(running, trials, module_project, name, error, words):
    played = play(running, "trials", trials[name])
    assert played.get("error", {}).get("type") == error, played
    assert words in played["error"]["message"]
    assert not (module_project.folder / "ran").exists()


def test_a_row_that_is_not_the_catalogues_is_refused(running, trials):
    for row in (trials["plain"] | {"task_key": "other"}, {"responses_create_params": {"input": "plain"}}):
        assert play(running, "trials", row)["error"]["type"] == "invalid_task"


def test_an_episode_whose_caller_has_left_is_cleaned_up(running, trials, module_project):
    url = running.url("trials")
    marker = module_project.folder / "held"
    with socket.create_connection(("127.0.0.1", int(url.rpartition(":")[2]))) as caller, ThreadPoolExecutor() as pool:
        pool.submit(request, f"{url}/run", trials["held"], sock=caller)
        folder = Path(wait_for(lambda: marker.exists() and marker.read_text()))
        assert folder.exists()
        assert play(running, "trials", trials["plain"])["reward"] == 0.5
        caller.shutdown(socket.SHUT_RDWR)
    wait_for(lambda: not folder.exists())


def test_what_would_leave_the_machine_or_run_on_it_is_refused_at_the_start(project):
    shipped = {"taskset": str(REPOSITORY / "agent_servers/verifiers_agent/configs/spell_backwards.py")}
    project.write("duel.py", DUEL)
    project.write("json.py", DUEL)
    cases = [
        (shipped, "10 tasks"),
        ({"taskset": "duel.py"}, "other_models: {crowd: KEY}"),
        ({"taskset": "json.py"}, "rename json.py"),
        ({"taskset": "nothing"}, "'nothing' not found"),
        (shipped | {"env": {"agent": {"harness": {"id": "bash"}}}}, "without a sandbox"),
        (shipped | {"env": {"agent": {"harness": {"id": "bash"}}}, "allow_host_commands": True}, "10 tasks"),
        (shipped | {"env": {"agent": {"runtime": {"type": "prime"}}}}, "'prime' is not one of"),
        (shipped | {"env": {"agent": {"model": "openai/other"}}}, "is not the policy's"),
        (shipped | {"env": {"agent": {"max_trns": 1}}}, "max_trns"),
        (shipped | {"other_models": {"agnt": "model"}}, "did you mean 'agent'"),
        (shipped | {"other_models": {"agent": "model"}}, "no seat for the policy"),
    ]
    command = [interpreter_with("verifiers"), "-P", "-c", LOAD_EACH, json.dumps([case[0] for case in cases])]
    said = map(json.loads, subprocess.check_output(command, env=project.env).splitlines())
    assert [(words, text) for (_, words), text in zip(cases, said, strict=True) if words not in text] == []
