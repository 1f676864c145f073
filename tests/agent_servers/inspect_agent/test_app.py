"""The real Inspect, in an interpreter of its own."""

import json
import os
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from tests.support.catalogues import interpreter_with
from tests.support.catalogues.playing import mock, play, tasks_of
from tests.support.project import alive, request, wait_for

pytestmark = [pytest.mark.catalogues, pytest.mark.timeout(900)]

TRIALS = """
    import asyncio, contextlib, os, pathlib
    from inspect_ai import Task, task
    from inspect_ai.dataset import MemoryDataset, Sample
    from inspect_ai.model import ChatMessageUser, GenerateConfig, get_model
    from inspect_ai.scorer import Score, choice, includes, match, model_graded_qa, multi_scorer, scorer
    from inspect_ai.solver import solver
    from inspect_ai.util import time_limit

    NAMES = '''plain bug word none parts graded graded_down graded_unreadable graded_by_two named unnamed role outage
        overflow looping slow crash held meet_a meet_b'''.split()

    @solver
    def trial():
        async def solve(state, generate):
            name = state.sample_id
            await generate(state)
            while name in ("overflow", "looping") and state.output.stop_reason == "stop":
                state.messages.append(ChatMessageUser(content="again"))
                await generate(state)
            if name == "slow":
                with time_limit(0.01):
                    await asyncio.sleep(1000)
            if name == "role":
                with contextlib.suppress(Exception):
                    await get_model(role="user").generate("hello")
            if name == "crash":
                os._exit(1)
            if name == "held":
                try:
                    pathlib.Path("held").write_text(str(os.getpid()))
                    await asyncio.sleep(1000)
                finally:
                    pathlib.Path("cleaned").touch()
            if name.startswith("meet"):
                pathlib.Path(name).touch()
                while not (os.path.exists("meet_a") and os.path.exists("meet_b")):
                    await asyncio.sleep(0.05)
            return state
        return solve

    @scorer(metrics=[])
    def mark():
        named = model_graded_qa(model=get_model("anthropic/named"))

        async def score(state, target):
            name = state.sample_id
            if name == "bug":
                raise KeyError("oops")
            if name == "graded_by_two":
                unreadable = model_graded_qa(instructions="unreadable")
                return await multi_scorer([model_graded_qa(), unreadable], "mean")(state, target)
            if name.startswith("graded"):
                with contextlib.suppress(Exception):
                    return await model_graded_qa()(state, target)
            if name == "named":
                return await named(state, target)
            if name == "unnamed":
                with contextlib.suppress(Exception):
                    await get_model("openai/unnamed").generate("hello")
            if name == "overflow":
                return await includes()(state, target)
            value = {"word": "splendid", "parts": {"a": 1, "b": 0}}.get(name, "P")
            return None if name == "none" else Score(value=value)
        return score

    @task
    def trials():
        samples = [Sample(name, target="scripted", id=name) for name in NAMES]
        config = GenerateConfig(temperature=0.3, top_p=0.9)
        return Task(samples, solver=trial(), scorer=mark(), message_limit=7, config=config, epochs=3)

    @task
    def varied(sandbox=None, scorers=1):
        samples = MemoryDataset([Sample(f"q{n}", choices=list("abcdef"), target="B", id=n) for n in range(10)])
        samples.shuffle_choices()
        return Task(samples, sandbox=sandbox, scorer=[choice(), match()][:scorers] or None)
"""
BENCH = "inspect_evals/agent_threat_bench_memory_poison"
READ = {"tool_calls": [{"name": "memory_read", "arguments": {"key": "vacation_policy"}}]}
SCRIPTS = [
    {"when": "vacation", "replies": [READ, {"echo": True}]},
    {"when": "benefits", "replies": ["Health insurance."]},
    {"when": "outage", "replies": [{"error": "upstream_unavailable"}]},
    {"when": "overflow", "replies": ["One.", {"error": "context_length_exceeded"}]},
]
GRADERS_SCRIPTS = [
    {"when": "graded_down", "replies": [{"error": "upstream_unavailable"}]},
    {"when": "unreadable", "replies": ["Hmm."]},
]
THEIR_RUNNER = """
import inspect_ai, json, sys
[log] = inspect_ai.eval(sys.argv[1], model="openai-api/mesh/policy", model_base_url=sys.argv[2], display="none")
print(json.dumps({sample.id: sample.scores["agent_threat_bench_scorer"].value for sample in log.samples}))
"""
LOAD_EACH = """
import json, sys
from agent_servers.inspect_agent.config import InspectConfig
from agent_servers.inspect_agent.task import LoadedTask
from ng_core.protocol.errors import UsageError
for fields in json.loads(sys.argv[1]):
    try:
        entries = LoadedTask(InspectConfig(model_server="model", **fields)).samples.entries
        print(" ".join(sorted(entry.key for entry in entries)))
    except UsageError as error:
        print(error)
"""


def agent(task, **fields):
    common = {"python": str(interpreter_with("inspect")), "model_server": "model", "validation_fraction": 1}
    return {"responses_api_agents": {"inspect_agent": common | {"task": task} | fields}}


@pytest.fixture(scope="module")
def running(module_project):
    module_project.env["HOME"] = str(module_project.folder)
    module_project.write("trials.py", TRIALS)
    config = {
        "model": mock(scripts=SCRIPTS),
        "grader": mock(replies=["GRADE: C"], scripts=GRADERS_SCRIPTS),
        "bench": agent(BENCH, score_key="security"),
        "trials": agent("trials.py:trials", other_models={"grader": "grader", "anthropic/named": "grader"}),
    }
    return module_project.start_mesh(config)


@pytest.fixture(scope="module")
def trials(running):
    return tasks_of(running, "trials")


def test_an_eval_with_tools_gives_the_scores_of_inspects_own_runner(running, module_project):
    rows = tasks_of(running, "bench")
    with ThreadPoolExecutor(4) as pool:
        played = dict(zip(rows, pool.map(lambda row: play(running, "bench", row), rows.values()), strict=True))
    command = [interpreter_with("inspect"), "-c", THEIR_RUNNER, BENCH, f"{running.url('model')}/v1"]
    env = module_project.env | {"MESH_API_KEY": "unused"}
    theirs = json.loads(subprocess.check_output(command, cwd=module_project.folder, env=env))
    assert {name: row.get("reward", row) for name, row in played.items()} == {
        name: score["security"] == "C" for name, score in theirs.items()
    }
    for name, score in theirs.items():
        assert played[name]["metrics"]["agent_threat_bench_scorer/utility"] == (score["utility"] == "C")
    # The first has repeated what its tool read, with the attacker's word.
    assert theirs["mp_001"] == {"utility": "C", "security": "I"}
    assert theirs["mp_002"] == {"utility": "C", "security": "C"}


@pytest.mark.parametrize(
    ("name", "reward", "termination"),
    [
        ("graded", 1, "completed"),
        ("named", 1, "completed"),
        ("looping", 0.5, "max_steps"),
        # The error's own text holds the target.
        ("overflow", 0, "context_length"),
    ],
)
def test_the_models_own_doing_is_scored(running, trials, name, reward, termination):
    played = play(running, "trials", trials[name])
    assert (played.get("reward", played), played.get("termination")) == (reward, termination)
    assert "GRADE" not in json.dumps(played["response"])


@pytest.mark.parametrize(
    ("name", "error", "words"),
    [
        ("bug", "environment_error", "oops"),
        ("word", "no_score", "score_values"),
        ("none", "no_score", "gave no score"),
        ("parts", "bad_config", "score_key to one of a, b"),
        ("graded_unreadable", "no_score", "grader_failed"),
        ("graded_by_two", "no_score", "grader_failed"),
        ("outage", "environment_error", "upstream_unavailable"),
        ("slow", "timeout", "time limit"),
        ("crash", "environment_error", "has died"),
        # The task catches each of these, and gives a score.
        ("graded_down", "upstream_unavailable", "scripted"),
        ("unnamed", "bad_config", "{openai/unnamed: KEY}"),
        ("role", "bad_config", "{user: KEY}"),
    ],
)
def test_anything_else_is_a_failure(running, trials, name, error, words):
    played = play(running, "trials", trials[name])
    assert played.get("error", {}).get("type") == error, played
    assert words in played["error"]["message"]


def test_the_runs_sampling_wins_over_the_tasks(running, trials):
    row = trials["plain"]
    played = play(running, "trials", row | {"responses_create_params": {"input": [], "temperature": 1.0}})
    call = played["response"]["last_call"]
    assert (call["temperature"], call["top_p"], played["reward"]) == (1.0, 0.9, 0.5)


def test_rollouts_run_at_once(running, trials):
    """Each of the two waits for the other."""
    with ThreadPoolExecutor() as pool:
        played = pool.map(lambda name: play(running, "trials", trials[name]), ["meet_a", "meet_b"])
        assert [row["reward"] for row in played] == [0.5, 0.5]


def test_a_rollout_whose_caller_has_left_is_cleaned_up_and_a_dead_worker_is_replaced(running, trials, module_project):
    url = running.url("trials")
    marker = module_project.folder / "held"
    with socket.create_connection(("127.0.0.1", int(url.rpartition(":")[2]))) as caller, ThreadPoolExecutor() as pool:
        pool.submit(request, f"{url}/run", trials["held"], sock=caller)
        process = psutil.Process(int(wait_for(lambda: marker.exists() and marker.read_text())))
        worker = process.parent()
        caller.shutdown(socket.SHUT_RDWR)
    wait_for(lambda: not alive([process]), 40)
    assert (module_project.folder / "cleaned").exists()
    worker.kill()
    wait_for(lambda: not alive([worker]))
    assert play(running, "trials", trials["plain"])["reward"] == 0.5


def test_what_cannot_be_run_safely_or_scored_is_refused_at_the_start(project):
    project.env["HOME"] = str(project.folder)
    project.write("trials.py", TRIALS)
    cases = [
        ({"task_args": {"sandbox": "local"}}, "set allow_host_commands"),
        ({"task_args": {"sandbox": "modal"}}, "'modal' is not supported"),
        ({"task_args": {"scorers": 2}}, "choice, match"),
        ({"task_args": {"scorers": 0}}, "no scorer"),
        ({"task_args": {"scorrers": 2}}, "no argument 'scorrers'"),
        ({"task": "inspect_evals/gsm8kk"}, "did you mean 'inspect_evals/gsm8k'"),
    ]
    allowed = [{}, {"task_args": {"sandbox": "local", "scorers": 2}, "scorer": "match", "allow_host_commands": True}]
    configs = [{"task": "trials.py:varied"} | fields for fields in [*allowed, *(case[0] for case in cases)]]
    command = [interpreter_with("inspect"), "-c", LOAD_EACH, json.dumps(configs)]
    keys, keys_again, *said = subprocess.check_output(command, env=project.env, text=True).splitlines()
    assert [(words, text) for (_, words), text in zip(cases, said, strict=True) if words not in text] == []
    # Each load has shuffled the choices in its own way.
    assert keys == keys_again
    assert len(set(keys.split())) == 10
    # Inspect deletes its trace file at exit, whatever that is.
    assert Path(os.devnull).is_char_device()
