"""The real NeMo Gym's servers, started from their own files. None of these starts Ray or calls out."""

import json
import signal
import socket

import psutil
import pytest

from ng_core.config.nemo_gym.package import find_package
from tests.support.nemo_gym import config_of, foreign_processes, nemo_gym_python
from tests.support.project import alive, gauge, request, wait_for
from tests.support.training import COLOURS, step_rows

pytestmark = [pytest.mark.catalogues, pytest.mark.timeout(900)]
COUNTER = "example_session_state_mgmt_resources_server"
ADD = {"tool_calls": [{"name": "increment_counter", "arguments": {"count": 2}}]}


def function(name):
    return {"type": "function", "name": name, "parameters": {"type": "object"}, "strict": False}


def row(*tools, **task):
    return {"responses_create_params": {"input": "Go.", "tools": list(map(function, tools))}, **task}


def mock(*replies, **fields):
    return {"responses_api_models": {"mock_model": {"replies": list(replies), **fields}}}


def config(server, policy, **more):
    return {
        "config_paths": [config_of(server)],
        "nemo_gym_python": str(nemo_gym_python()),
        "policy_model": policy,
    } | more


def tool_results(record):
    return [item["output"] for item in record["response"]["output"] if item["type"] == "function_call_output"]


def test_its_file_and_its_rows_run_unchanged_and_can_be_scored_again(project):
    project.write("model.yaml", {"policy_model": mock(r"\boxed{B}")})
    arguments = (f"+config_paths=[{config_of('mcqa')},model.yaml]", f"+nemo_gym_python={nemo_gym_python()}")
    project.run("ng_collect_rollouts", *arguments, "+output_jsonl_fpath=out.jsonl", "+responses_create_params.top_k=5")
    rewards = [record["reward"] for record in project.records()]
    assert rewards == [record["expected_answer"] == "B" for record in project.records()]
    assert set(rewards) == {0, 1}
    project.run("ng_reverify", "out.jsonl", *arguments, "+output_jsonl_fpath=again.jsonl")
    assert [record["reward"] for record in project.records("again.jsonl")] == rewards


@pytest.fixture(scope="module")
def running(module_project):
    policy = mock(ADD, {"tool_calls": [{"name": "increment_counter"}]}, ADD, "Done.", delay=0.2)
    counter = config("example_session_state_mgmt", policy, **{COUNTER: {"unresponsive_timeout": 10}})
    return module_project.start_mesh(counter)


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP])
def test_rollouts_that_lose_their_sessions_start_over(module_project, running, fault):
    """A fresh session would count from 0, and score 0."""
    module_project.write("in.jsonl", [row("increment_counter", initial_count=3, expected_count=7)] * 24)
    restarts = running.instance(COUNTER)["restarts"]
    [foreign] = foreign_processes(running)
    collector = module_project.start_collector("+overwrite=true", "+num_samples_in_parallel=8", via=running)
    wait_for(lambda: gauge(running.url(COUNTER), "sessions_open") == 8)
    foreign.send_signal(fault)
    assert "trying the rollout again" in collector.ends_with(0).output
    module_project.assert_each_scored_once(24)
    assert running.instance(COUNTER)["restarts"] == restarts + 1
    assert alive([foreign]) == []
    # The model's second call lacks its argument, and NeMo Gym's refusal is that call's result.
    assert "Field required" in tool_results(module_project.records()[0])[1]


def test_tool_calls_are_never_scored_on_a_fresh_session(running):
    call = {"type": "function_call", "call_id": "c", "name": "increment_counter", "arguments": "{}"}
    output = [call, {"type": "function_call_output", "call_id": "c", "output": "{}"}]
    body = row("increment_counter", initial_count=3, expected_count=3, response={"output": output})
    verify = f"{running.url(COUNTER)}/verify"
    assert request(verify, body).json["error"]["type"] == "not_replayable"
    assert request(verify, body, {"X-Rollout-Id": "a.1", "X-Rollout-Session": "open"}).status == 410
    said = {"output": [{"role": "assistant", "content": "It is 3 already."}]}
    assert request(verify, body | {"response": said}).json["reward"] == 1


def test_a_row_that_it_refuses_is_a_failure(running):
    reply = request(f"{running.url(COUNTER)}/verify", row(response={"output": []}))
    assert reply.json["error"]["type"] == "invalid_task"
    assert "initial_count" in reply.json["error"]["message"]


def test_its_own_port_is_closed_to_others_and_it_ends_with_the_launcher(running):
    [foreign] = foreign_processes(running)
    [port] = {each.laddr.port for each in foreign.net_connections() if each.status == psutil.CONN_LISTEN}
    assert request(f"http://127.0.0.1:{port}/health").status == 401
    running.process.kill()
    wait_for(lambda: not alive([foreign]))


def test_the_ground_truths_calls_score_only_in_their_own_task(project):
    examples = find_package(str(nemo_gym_python())).server_folder("workplace_assistant") / "data/example.jsonl"
    first = json.loads(examples.read_text().partition("\n")[0])
    project.write("mesh.yaml", config("workplace_assistant", mock({"tool_calls": first["ground_truth"]}, "Done.")))
    project.run("ng_collect_rollouts", "+config_paths=[mesh.yaml]", "+output_jsonl_fpath=out.jsonl")
    assert [record["reward"] for record in project.records()] == [1, 0, 0, 0, 0]


def test_a_judge_is_reached_and_its_failure_is_no_score(project):
    broken = {"when": "BREAK THE JUDGE", "replies": [{"error": "upstream_rejected"}]}
    project.write("mesh.yaml", config("abstention", mock(r"\boxed{Oslo}"), genrm_model=mock("A", scripts=[broken])))
    project.write("in.jsonl", [row(question=text, answer="Oslo") for text in ("Where?", "BREAK THE JUDGE") * 3])
    project.collect(status=1)
    assert [(record["_ng_task_index"], record["reward"]) for record in project.records()] == [(0, 1), (2, 1), (4, 1)]
    errors = [(failure["error"]["server"], failure["error"]["type"]) for failure in project.failures()]
    assert errors == [("genrm_model", "upstream_rejected")] * 3


def test_the_models_code_sees_neither_the_users_files_nor_the_network(project):
    secret = project.write("secret.txt", "hidden words")
    project.env["A_KEY_OF_THE_USERS"] = "hidden key"
    with socket.create_server(("127.0.0.1", 0)) as ours:
        programs = [
            "print(6 * 7)",
            f"import io; print(io.open({str(secret)!r}).read())",
            f"import socket; socket.create_connection({ours.getsockname()})",
            "import os; print(os.environ)",
            "import io; io.open('app.py', 'a')",
        ]
        calls = [{"name": "execute_python", "arguments": {"code": code}} for code in programs]
        project.write("mesh.yaml", config("math_with_code", mock({"tool_calls": calls}, r"\boxed{42}")))
        project.write("in.jsonl", [row("execute_python", expected_result="42")])
        project.collect()
    project.assert_each_scored_once(1)
    product, file, network, variables, writing = tool_results(project.records()[0])
    assert json.loads(product)["stdout"] == "42\n"
    assert "No such file" in file
    assert "Connection refused" in network
    assert "PATH" in variables and "hidden key" not in variables
    assert "Read-only file system" in writing


def test_a_missing_package_gives_the_line_that_installs_it(project):
    project.write("mesh.yaml", config("ruler2", mock("Hi")))
    output = project.run("ng_collect_rollouts", "+config_paths=[mesh.yaml]", status=2).output
    assert "No module named 'editdistance'" in output
    assert f"uv pip install --python {nemo_gym_python()} editdistance" in output


def test_training_on_steps_survives_a_kill(project, guesser):
    """The environment asks a second question, and scores the answer to that."""
    rows = [
        {"prompt": "say red", "follow_ups": [f"say {colour}"], "expected_answer": colour} for colour in COLOURS * 10
    ]
    policy = {"responses_api_models": {"transformers_model": {"model_name": str(guesser), "max_new_tokens": 3}}}
    fields = {"model_server": "policy_model", "learning_rate": 2e-3, "groups_per_step": 6, "validate_every": None}
    trainer = {"trainer_server": {"policy_trainer": fields}}
    project.write("mesh.yaml", config("example_multi_turn_gymnasium", policy, trainer=trainer, output_dir="run"))
    project.write("train.jsonl", rows)
    training = project.start("ng_train", "+config_paths=[mesh.yaml]", "+train_fpath=train.jsonl", "+max_steps=8")
    wait_for(lambda: step_rows(project) or training.process.poll() is not None, 600)
    [foreign] = foreign_processes(training)
    foreign.kill()
    assert "restarting it" in training.ends_with(0, 600).output
    steps = step_rows(project)
    assert [step["step"] for step in steps] == list(range(1, 9))
    assert all(step["logprob_abs_diff"] < 1e-3 and 0 < step["reward_mean"] <= 1 for step in steps)


def test_a_misspelt_field_is_refused(project):
    project.write("mesh.yaml", config("mcqa", mock("A")))
    output = project.run(
        "ng_collect_rollouts", "+config_paths=[mesh.yaml]", "+mcqa.grading_mod=lenient", status=2
    ).output
    assert "no field 'grading_mod'; did you mean 'grading_mode'?" in output
