"""NexRL's worker options, and its workspaces."""

import asyncio
import shutil
from pathlib import Path

import pytest
import yaml

from ng_core.config.load import load_config
from ng_core.protocol.errors import UsageError
from resources_servers.nexau_workspace.app import NexauWorkspace, WorkspaceConfig
from tests.support.project import REPOSITORY, request
from tests.support.upstream import Upstream, responses_reply

SHIPPED = REPOSITORY / "agent_servers/rollout_worker/configs"
NEXAU = {
    "type": "nexau",
    "nexau_agent_config_path": "agent_workspace/agent_config.yaml",
    "evaluator_module_path": "agent_workspace/evaluator.py:CustomEvaluator",
    "nexau_agent_workspace": "agent_workspace",
}
CUSTOM = {
    "custom_rollout_worker_module_path": "agent_workspace/my_worker.py",
    "custom_rollout_worker_class_name": "MyWorker",
}
WORKERS = {
    "simple": {"type": "simple", "num_workers": 32, "need_llm_inference": True, "temperature": 0.3},
    "math": {"type": "agent", "agent_cls": "single_turn_math", "agent": {"math": {"judge_mode": "rule"}}},
    "nexau": NEXAU | CUSTOM | {"task_name": "mine", "max_response_length": "${data.max_response_length}", "timeout": 3},
    "mock": {"type": "mock", "num_workers": 4, "need_llm_inference": False},
}
TOOL = """
    import time

    def add(a, b):
        time.sleep(60 * (a == 13))
        return a + b if a else 1 / a
"""


def nested(**workers):
    return {key: {"responses_api_agents": {"rollout_worker": fields}} for key, fields in workers.items()}


def model(seen):
    """Calls `add` with the prompt's last word and says its result, or without tools repeats the prompt."""
    first, *_, last = seen.body["input"] * 2
    if seen.body.get("tools") and "output" not in last:
        item = {"type": "function_call", "call_id": "c", "name": "add", "arguments": first["content"].split()[-1]}
    else:
        item = {"type": "message", "role": "assistant", "content": last.get("output") or last["content"]}
    return 200, responses_reply(seen.body) | {"output": [item]}, {}


@pytest.fixture(scope="module")
def policy():
    with Upstream() as upstream:
        upstream.behave = model
        yield upstream


@pytest.fixture(scope="module")
def running(module_project, policy):
    shutil.copytree(SHIPPED, module_project.folder / "recipe")
    module_project.write("recipe/agent_workspace/sums.py", TOOL)
    module_project.write("recipe/mine.yaml", nested(**WORKERS) | {"data": {"max_response_length": 99}})
    config = {"config_paths": ["recipe/mine.yaml"], "policy_model": {"responses_api_models": policy.model()}}
    return module_project.start_mesh(config)


def run(running, key, prompt, answer="42", **params):
    row = {"query": prompt, "answer": answer, "expected_answer": answer}
    row["responses_create_params"] = {"input": [{"role": "user", "content": prompt}], **params}
    return request(f"{running.url(key)}/run", row).json


def test_simple_compares_the_tagged_answer_and_its_temperature_is_a_default(running, policy):
    assert [run(running, "simple", said)["reward"] for said in ("<answer> 42 </answer>", "42")] == [1, 0]
    assert policy.seen[-1].body["temperature"] == 0.3
    run(running, "simple", "hi", temperature=0)
    assert policy.seen[-1].body["temperature"] == 0
    assert run(running, "simple", "<answer></answer>", answer="")["error"]["type"] == "unreadable_gold"


def test_single_turn_math_grades_as_the_maths_server_does(running):
    assert run(running, "math", r"\boxed{\frac{84}{2}}")["library_reward"] == 1


def test_mock_leaves_the_policy_alone(running, policy):
    calls = len(policy.seen)
    assert run(running, "mock", "hi", answer=None)["reward"] == 0
    assert len(policy.seen) == calls


def test_nexau_has_its_prompt_tools_sampling_and_evaluator(running, policy):
    scored = run(running, "nexau", '{"a":19,"b":23}')
    assert (scored["reward"], scored["metrics"], scored["task_name"]) == (1, {"tool_calls": 1}, "mine")
    sent = policy.seen[-1].body
    assert (sent["model"], sent["temperature"], sent["max_output_tokens"]) == ("hosted", 0.7, 99)
    assert sent["input"][0]["content"].startswith("Task: ")
    assert sent["instructions"].startswith("Today is 2")


@pytest.mark.parametrize(
    "arguments", ['{"a":"x","b":1}', '{"a":1}', '{"a":1,"b":2,"c":3}', '{"a":1,"b":2,"\\ud800":3}']
)
def test_bad_arguments_go_back_to_the_model(running, arguments):
    scored = run(running, "nexau", arguments)
    assert (scored["reward"], "bad arguments for add" in scored["response"]["output"][1]["output"]) == (0, True)


def test_a_tool_that_raises_or_blocks_fails_its_own_rollout_only(running):
    assert "ZeroDivisionError" in run(running, "nexau", '{"a":0,"b":1}')["error"]["message"]
    assert run(running, "nexau", '{"a":13,"b":1}')["error"]["type"] == "timeout"
    assert run(running, "nexau", '{"a":41,"b":1}')["reward"] == 1


def test_the_shipped_recipe_runs_and_resumes(project):
    script = {"replies": [{"tool_calls": [{"name": "add", "arguments": {"a": 19, "b": 23}}]}, {"echo": True}]}
    policy = {"responses_api_models": {"mock_model": script}}
    project.write(
        "mesh.yaml", {"config_paths": ["agent_servers/rollout_worker/configs/nexau.yaml"], "policy_model": policy}
    )
    for _ in range(2):
        project.run("ng_collect_rollouts", "+config_paths=[mesh.yaml]", "+output_jsonl_fpath=out.jsonl")
        assert [record["reward"] for record in project.records()] == [1, 0, 0]


@pytest.mark.parametrize(
    ("config", "said"),
    [
        (
            {"rollout_worker": {"type": "simple"}},
            "my_agent:\n    responses_api_agents:\n      rollout_worker:\n        type",
        ),
        (nested(w={"type": "nexau"}), "nexau_agent_config_path: is required for type nexau"),
        (nested(w=NEXAU | {"evaluator_module_path": "agent_workspace/gone.py:E"}), "'agent_workspace/gone.py' is not"),
        (
            nested(w=WORKERS["math"] | {"agent": {"math": {"judge_mode": "llm_judge"}}}),
            "judge_model_server: is required",
        ),
        (nested(w={"type": "simple", "agent_cls": "single_turn_math"}), "is for type agent only"),
    ],
)
def test_mistakes_in_a_recipe(project, config, said):
    shutil.copytree(SHIPPED / "agent_workspace", "agent_workspace")
    project.write("mesh.yaml", config | {"policy_model": {"responses_api_models": {"mock_model": {}}}})
    assert said in "\n".join(map(str, load_config(["+config_paths=[mesh.yaml]"]).errors))


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"sub_agents": []}, r"agent_config.yaml:\d+: sub_agents: is not supported"),
        ({"llm_config": {"extra_body": {}}}, "llm_config.extra_body: is not supported"),
        ({"system_prompt": "{{user}}"}, "'user' is undefined"),
        ({"tools": [{"name": "a", "config_path": "tools/gone.yaml"}]}, "can't read .*/tools/gone.yaml"),
        ({"tools": [{"name": "a", "config_path": "tools/add.yaml"}]}, "needs `binding"),
        (
            {"tools": [{"name": "a", "yaml_path": "tools/add.yaml", "binding": "gone:f"}]},
            "looked for in .*workspace/gone.py",
        ),
        ({"tools": []}, "evaluator.py has no class 'Gone'"),
    ],
)
def test_mistakes_in_a_workspace(project, monkeypatch, change, said):
    monkeypatch.syspath_prepend(
        folder := Path(shutil.copytree(SHIPPED / "agent_workspace", project.folder / "workspace"))
    )
    file = project.write(
        "workspace/agent_config.yaml", yaml.safe_load((folder / "agent_config.yaml").read_text()) | change
    )
    config = WorkspaceConfig(nexau_agent_config_path=str(file), evaluator_module_path=f"{folder}/evaluator.py:Gone")
    with pytest.raises(UsageError, match=said):
        asyncio.run(NexauWorkspace.lifespan(config).__aenter__())
