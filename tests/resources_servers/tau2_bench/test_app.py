"""tau2-bench is only in its repository, so the tests that run it need TAU2_PYTHON and TAU2_CHECKOUT."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support.catalogues import tau2_runner
from tests.support.project import mesh
from tests.support.training import held_out, start_training, step_rows, write_task

SHIPPED = "resources_servers/tau2_bench/configs/tau2_bench.yaml"
STOP = "Thanks. ###STOP###"
LIMITS = {"max_steps": 60, "max_errors": 4}
# A user's script is chosen by its system message. What it is asked is noted, to compare the two runners.
USER = """
    import json
    from models_servers.mock_model import app

    class User(app.MockModel):
        async def chat(self, request, caller):
            tools = [tool["function"]["name"] for tool in request.get("tools") or ()]
            with open("asked.jsonl", "a") as asked:
                said = [(message["role"], message.get("content") or "") for message in request["messages"]]
                print(json.dumps([tools, said]), file=asked)
            system, *others = request["messages"]
            return await super().chat(request | {"messages": [system | {"role": "user"}, *others]}, caller)
"""


@pytest.fixture
def python():
    if not {"TAU2_PYTHON", "TAU2_CHECKOUT"} <= os.environ.keys():
        pytest.skip("set TAU2_CHECKOUT to a clone of tau2-bench, and TAU2_PYTHON to a Python with it and Rollmesh")
    return os.environ["TAU2_PYTHON"]


def tasks_in(domain, file="tasks.json"):
    tasks = Path(os.environ["TAU2_CHECKOUT"], "data/tau2/domains", domain, file)
    return {task["id"]: task for task in json.loads(tasks.read_text())}


def calling(*actions, text=""):
    return {"text": text, "tool_calls": [{"name": a["name"], "arguments": a["arguments"]} for a in actions]}


def actions_of(task):
    return task["evaluation_criteria"].get("actions") or []


def rulings(task, met=True):
    assertions = task["evaluation_criteria"].get("nl_assertions") or []
    return json.dumps({"results": [{"expectedOutcome": a, "reasoning": "", "metExpectation": met} for a in assertions]})


def case(task, model, user=(STOP,), judge=None):
    return {"task": task, "model": model, "user": user, "judge": [judge or rulings(task)]}


def solved(task, **others):
    """The task's own solution, in which the user's calls answer a message of the model's."""
    model = ["Let me see."]
    user = ["Go on."]
    for action in actions_of(task):
        if action.get("requestor") == "user":
            model.append("Please do that.")
            user += [calling(action), "Done."]
        else:
            model.append(calling(action))
    return case(task, [*model, "That is all."], [*user, STOP], **others)


def copy_data(project, domain):
    for folder in ("user_simulator", f"domains/{domain}"):
        shutil.copytree(Path(os.environ["TAU2_CHECKOUT"], "data/tau2", folder), project.folder / "data/tau2" / folder)
    project.env |= {"TAU2_DATA_DIR": str(project.folder / "data"), "LITELLM_LOCAL_MODEL_COST_MAP": "True"}


def start(project, python, domain, cases):
    """A mesh on a copy of the domain whose tasks are the cases. Each has its name as its id and its user's persona."""
    copy_data(project, domain)
    tasks = []
    scripts = {"model": [], "user": [], "judge": []}
    for name, replies in cases.items():
        mark = f"[[{name}]]"
        task = replies["task"]
        tasks.append(task | {"id": name, "user_scenario": task["user_scenario"] | {"persona": mark}})
        for role, script in scripts.items():
            script.append({"when": mark, "replies": [mark] * (role == "user") + list(replies[role])})
    project.write(f"data/tau2/domains/{domain}/tasks.json", json.dumps(tasks))
    project.write("in.jsonl", [{"task_id": name} for name in cases])
    project.write("user.py", USER)
    fields = {"python": python, "tau2_domain": domain, "user_model_server": "user", "judge_model_server": "judge"}
    fields |= {"max_messages": LIMITS["max_steps"], "max_errors": LIMITS["max_errors"]}
    config = mesh({"mock_model": {"scripts": scripts["model"]}}, {"tau2_bench": fields})
    config["user"] = {"responses_api_models": {"user": {"entrypoint": "user.py", "scripts": scripts["user"]}}}
    config["judge"] = {"responses_api_models": {"mock_model": {"scripts": scripts["judge"]}}}
    return project.start_mesh(config)


def rewards_of_both(project, python, domain, cases):
    """The rewards by case, once they and the conversations have been found equal to those of tau2's own runner."""
    running = start(project, python, domain, cases)
    project.start_collector(via=running).ends_with(0, seconds=1200)
    asked = project.folder / "asked.jsonl"
    asked_by_us = sorted(asked.read_text().splitlines())
    asked.unlink()
    urls = {key: running.url(key) for key in ("model", "user", "judge")}
    command = [python, tau2_runner.__file__, json.dumps([domain, urls, LIMITS, list(cases)])]
    with open(project.folder / "tau2.log", "w") as log:
        output = subprocess.check_output(command, env=project.env, stderr=log)
    records = project.records()
    for record, theirs in zip(records, json.loads(output.splitlines()[-1]), strict=True):
        name = record["task_id"]
        assert (name, record["reward"], record["tau2_termination"]) == (name, theirs["reward"], theirs["ending"])
        results = [item["output"] for item in record["response"]["output"] if item["type"] == "function_call_output"]
        if "refused" not in name:
            assert results[: len(theirs["results"])] == theirs["results"]
    assert asked_by_us == sorted(asked.read_text().splitlines())
    return {record["task_id"]: record["reward"] for record in records}


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_retail_gives_the_rewards_of_tau2s_own_runner(project, python):
    tasks = tasks_in("retail")
    task = tasks["0"]
    actions = actions_of(task)
    judged = next(task for task in tasks.values() if task["evaluation_criteria"].get("nl_assertions"))
    unknown_order = {"name": "get_order_details", "arguments": {"order_id": "#0"}}
    sums = [{"name": "calculate", "arguments": {"expression": text}} for text in ("2 ** 3 / 7", "1 / 0", "(1")]
    refused = [{"name": "no_such_tool", "arguments": {}}, {"name": actions[-1]["name"], "arguments": {}}]
    passing = {
        "solved": solved(task),
        "all calls at once": case(task, [calling(*actions, text="One moment."), "Done."]),
        "sums": case(task, [calling(*sums), calling(*actions), "Done."]),
        "after refused calls": case(task, [calling(*refused, *actions), "Done."]),
        "judged right": solved(judged),
    }
    failing = {
        "last call missing": case(task, [calling(*actions[:-1]), "Done."]),
        "judged wrong": solved(judged, judge=rulings(judged, met=False)),
        "too many errors": case(task, [calling(*actions), *[calling(unknown_order)] * 4, "Done."]),
        "too many refused calls": case(task, [calling(*actions), calling(*refused, *refused), "Done."]),
        "endless talk": case(task, [calling(*actions), "More?"], ["More."]),
        "endless calls": case(task, [calling(*actions), calling(actions[0])]),
    }
    rewards = rewards_of_both(project, python, "retail", passing | failing)
    assert rewards == dict.fromkeys(passing, 1) | dict.fromkeys(failing, 0)


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.parametrize(("domain", "file", "step"), [("retail", "tasks.json", 10), ("telecom", "tasks_small.json", 1)])
def test_tasks_own_solutions_get_what_tau2s_own_runner_gives(project, python, domain, file, step):
    tasks = list(tasks_in(domain, file).values())[::step]
    cases = {f"task {index}": solved(task) for index, task in enumerate(tasks)}
    assert list(rewards_of_both(project, python, domain, cases).values()) == [1] * len(tasks)


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_only_the_policys_faults_are_scored(project, python):
    task = tasks_in("mock")["create_task_1"]
    judged = task | {"evaluation_criteria": task["evaluation_criteria"] | {"reward_basis": ["DB", "NL_ASSERTION"]}}
    assertion = {"env_type": "assistant", "func_name": "no_such_check", "arguments": {}}
    outage = {"error": "upstream_unavailable"}
    cases = {
        "silent": case(task, [calling(*actions_of(task)), ""]),
        "user down": case(task, ["Hello."], [outage]),
        "user silent": case(task, ["Hello."], [""]),
        "user's calls fail": case(task, ["Hello."], [calling({"name": "no_such_tool", "arguments": {}})]),
        "user never answers": case(task, ["Hello."], [calling({"name": "check_notifications", "arguments": {}})]),
        "judge down": solved(judged, judge=outage),
        "judge skips": solved(judged, judge='{"results": []}'),
        "evaluator's bug": solved(task | {"evaluation_criteria": {"env_assertions": [assertion]}}),
        "midway": solved(tasks_in("mock")["update_task_with_message_history"]),
    }
    project.collect(via=start(project, python, "mock", cases), status=1)
    assert [(r["task_id"], r["reward"], r["tau2_termination"]) for r in project.records()] == [
        ("silent", 0, "agent_error")
    ]
    causes = ["scripted error", "is empty", "kept failing", "without answering", "scripted error", "0 of 1"]
    causes += ["no_such_check", "middle of a conversation"]
    for failure, cause in zip(project.failures(), causes, strict=True):
        assert cause in failure["error"]["message"]


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_the_shipped_config_evaluates_the_held_out_tasks_without_a_dataset(project, python):
    replies = {"policy_model": ["Sorry."], "user": ["Help.", STOP]}
    models = {key: {"responses_api_models": {"mock_model": {"replies": script}}} for key, script in replies.items()}
    judge = {"responses_api_models": {"mock_model": {"replies": ["unused"]}}}
    project.write("models.yaml", models | {"judge_model": judge})
    project.env["TAU2_DATA_DIR"] = str(Path(os.environ["TAU2_CHECKOUT"], "data"))
    settings = [f"+tau2_bench.python={python}", "+tau2_bench.user_model_server=user", "+tau2_bench.max_messages=3"]
    files = [f"+config_paths=[{SHIPPED},models.yaml]", "+output_jsonl_fpath=out.jsonl"]
    project.run("ng_collect_rollouts", *files, *settings)
    splits = json.loads(Path(project.env["TAU2_DATA_DIR"], "tau2/domains/retail/split_tasks.json").read_text())
    assert sorted(record["task_id"] for record in project.records()) == sorted(splits["test"])


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_a_tiny_model_trains_on_the_train_split(project, python, guesser):
    copy_data(project, "mock")
    task = tasks_in("mock")["create_task_1"] | {"evaluation_criteria": {"communicate_info": ["red"]}}
    project.write("data/tau2/domains/mock/tasks.json", json.dumps([task | {"id": name} for name in "abc"]))
    project.write("data/tau2/domains/mock/split_tasks.json", json.dumps({"train": list("abc"), "test": ["c"]}))
    # tau2's system message is longer than its context.
    model = shutil.copytree(guesser, project.folder / "model")
    sizes = json.loads((model / "config.json").read_text()) | {"max_position_embeddings": 1024}
    (model / "config.json").write_text(json.dumps(sizes))
    # After so strange a prompt it rambles, and a reply that is cut off gets 0.
    engine = ("transformers_model", {"max_new_tokens": 40})
    config = write_task(project, model, engine=engine, max_steps=3, groups_per_step=2, validate_every=3)
    fields = {"python": python, "tau2_domain": "mock", "user_model_server": "user"}
    config["env"] = {"resources_servers": {"tau2_bench": fields}}
    config["user"] = {"responses_api_models": {"mock_model": {"replies": ["say red", STOP]}}}
    config["agent"]["responses_api_agents"]["simple_agent"] |= {"datasets": [], "max_steps": 10}
    project.write("mesh.yaml", config)
    start_training(project).ends_with(0, seconds=1500)
    steps = step_rows(project)
    assert len(steps) == 3 and 3 in held_out(project)
    assert max(row["logprob_abs_diff"] for row in steps) < 1e-3
    assert any(0 < row["reward_mean"] < 1 for row in steps)


@pytest.mark.catalogues
def test_the_unrelated_package_of_the_same_name_is_not_taken_for_it(project):
    project.write("elsewhere/tau2/__init__.py", "")
    project.env["PYTHONPATH"] = str(project.folder / "elsewhere")
    project.write("mesh.yaml", mesh(resources={"tau2_bench": {"tau2_domain": "retail", "user_model_server": "model"}}))
    project.prompts(1)
    collector = project.start_collector()
    assert collector.process.wait(240) != 0
    assert "Install it from its repository" in collector.output
