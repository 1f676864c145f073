"""Others' code as an agent: a function, and a server that speaks rLLM's protocol."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.project import REPOSITORY, free_port, gauge, request, wait_for
from tests.support.upstream import Upstream

AGENT = """
    import asyncio, json, os, time, urllib.error, urllib.request

    def chat(base_url, *texts, timeout=60, **sampling):
        messages = [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]
        body = json.dumps({"messages": messages, **sampling}).encode()
        with urllib.request.urlopen(f"{base_url}/chat/completions", body, timeout) as reply:
            return json.load(reply)["choices"][0]["message"]["content"]

    def fetch(url, body=None):
        urllib.request.urlopen(url, body and json.dumps(body).encode()).close()

    async def block():
        open("blocking", "w").close()
        while not os.path.exists("released"):
            time.sleep(0.02)
        return 0.25

    def solve(task, base_url):
        return eval(task["code"], globals() | {"say": lambda text: chat(base_url, text), "url": base_url})

    def swallow(call):
        try:
            call()
        except OSError:
            return 0

    def fail(error):
        raise error
"""
SCRIPTS = [{"when": "overflow", "replies": [{"error": "context_length_exceeded"}]}]
SCRIPTS += [{"when": "steps", "replies": ["One.", "Two."]}]


def agent(implementation, **fields):
    return {"responses_api_agents": {implementation: {"model_server": "model", **fields}}}


def row(**columns):
    return {"responses_create_params": {"input": "task"}, **columns}


def as_rllms_agent(seen):
    """Calls the model once, and answers with what the task says."""
    if seen.path != "/generate_episode":
        return 404, {}, {}
    task, url = seen.body["task"], seen.body["inference_api_url"]
    request(f"{url}/model_response", {"messages": [{"role": "user", "content": "hi"}]})
    return task.get("status", 200), json.dumps(task["reply"]).replace("URL", url).encode(), {}


@pytest.fixture(scope="module")
def far():
    with Upstream() as first, Upstream() as second:
        first.behave = second.behave = as_rllms_agent
        yield first, second


@pytest.fixture(scope="module")
def running(module_project, far):
    module_project.write("mine.py", AGENT)
    endpoints = [far[0].origin, f"http://127.0.0.1:{free_port()}", far[1].origin, f"{far[1].origin}/gone"]
    config = {
        "model": {"responses_api_models": {"mock_model": {"scripts": SCRIPTS}}},
        "slow": {"responses_api_models": {"mock_model": {"delay": 0.3}}},
        "hasty": agent("python_agent", function="mine.py:solve", model_server="slow"),
        "env": {"resources_servers": {"exact_answer": {}}},
        "mine": agent("python_agent", function="mine.py:solve", resources_server="env"),
        "remote": agent("remote_agent", endpoints=endpoints, endpoint_token="theirs-alone", retry_limit=2),
        "mesh_token": "ours-alone",
    }
    return module_project.start_mesh(config)


def episodes_of(side):
    return sum(seen.path == "/generate_episode" for seen in side.seen)


def run(running, key, query="", **columns):
    return request(f"{running.url(key)}/run{query}", row(**columns)).json


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("say('<answer>7</answer>')", {"reward": 1, "extracted_answer": "7", "termination": "completed"}),
        ("say('seven') and '<answer>8</answer>'", {"reward": 0, "extracted_answer": "8"}),
        ("say('hi') == 'hi'", {"reward": 1}),
        ("say('hi') and {'reward': 0.5, 'tries': 3}", {"reward": 0.5, "tries": 3}),
        ("say('hi') and asyncio.sleep(0, 2)", {"reward": 2}),
        ("[say('hi'), swallow(lambda: say('overflow')), fail(OSError())]", {"reward": 0}),
        (
            "say('hi') and {'episode': {'trajectories': [], 'termination_reason': 'max_turns_exceeded'}}",
            {"reward": 0, "termination": "max_steps"},
        ),
        ("[swallow(lambda: say('overflow')), say('shorter'), 1][-1]", {"reward": 1, "termination": "completed"}),
        ("[swallow(lambda: chat(url, 'hi', n=0)), say('hi'), 1][-1]", {"reward": 1}),
        ("[swallow(lambda: chat(url + '/v1', 'hi')), say('hi'), 1][-1]", {"reward": 1}),
        ("[say('hi'), swallow(lambda: fetch(url + '/models/policy')), 1][-1]", {"reward": 1}),
        ("[say('hi'), swallow(lambda: fetch(url + '/api/show', {'name': 'policy'})), 1][-1]", {"reward": 1}),
        ("[say('<answer>8</answer>'), say('overflow')]", {"reward": 0, "termination": "context_length"}),
    ],
)
def test_what_a_function_may_return(running, code, expected):
    scored = run(running, "mine", code=code, expected_answer=7)
    assert {name: scored.get(name) for name in expected} == expected, scored
    assert scored["response"]["output"][0]["content"][0]["text"] in code


@pytest.mark.parametrize(
    ("code", "kind", "said"),
    [
        ("say('hi') and fail(KeyError(url))", "agent_error", "solve raised KeyError"),
        ("fail(SystemExit(3))", "agent_error", "SystemExit"),
        ("1.0", "model_not_called", "never reached the model"),
        ("say('hi') and None", "bad_reply", "no answer, reward or episode"),
        ("say('hi') and float('nan')", "bad_reply", "finite"),
        ("swallow(lambda: say('overflow'))", "context_length_exceeded", "scripted"),
        ("say('hi') and swallow(lambda: chat(url, 'hi', n=0))", "invalid_request", "n: "),
        ("[swallow(lambda: chat(url, 'solve', n=0)), say('hi')][-1]", "invalid_request", "n: "),
        ("[swallow(lambda: say('a' * 2**26)), say('hi')][-1]", "too_large", "max_body_bytes"),
        ("[swallow(lambda: chat(url)), say('hi')][-1]", "invalid_request", "messages"),
        ("[say('hi'), swallow(lambda: chat(url + '/v1', 'solve'))][0]", "not_found", "POST /v1/v1/chat/completions"),
        ("[swallow(lambda: fetch(url + '/embeddings', {'input': 'x'})), say('hi')][-1]", "not_found", "/embeddings"),
    ],
)
def test_what_is_no_reward(running, code, kind, said):
    reply = run(running, "mine", code=code, expected_answer=7)
    assert "reward" not in reply
    assert (reply["error"]["type"], said in reply["error"]["message"]) == (kind, True), reply
    assert "~" not in reply["error"]["message"].replace("~***", "")
    assert "~" not in running.output.replace("~***", "")
    wait_for(lambda: gauge(running.url("model"), "traces_open") == 0)


@pytest.mark.parametrize(("then", "outcome"), [("other", "call_abandoned"), ("same", 1)])
def test_a_time_out_is_mended_only_by_asking_the_same_again(running, then, outcome):
    reply = run(running, "hasty", code=f"[swallow(lambda: chat(url, 'same', timeout=0.1)), say('{then}'), 1][-1]")
    assert (reply["error"]["type"] if "error" in reply else reply["reward"]) == outcome


def test_the_runs_sampling_fills_in_and_the_row_shows_what_was_used(running):
    def scored(code):
        params = {"input": "task", "temperature": 0, "max_output_tokens": 2}
        row = request(f"{running.url('mine')}/run", {"responses_create_params": params, "code": code}).json
        used = row["responses_create_params"]
        return row["reward"], row["response"]["last_call"]["temperature"], used.get("temperature"), row["termination"]

    assert scored("len(say('a b c'))") == (3, 0, 0, "max_output_tokens")
    assert scored("len(chat(url, 'a b c', temperature=0.7, max_completion_tokens=9))") == (5, 0.7, 0.7, "completed")
    assert scored("len(say('a') + chat(url, 'b', temperature=0.7))") == (2, 0.7, None, "completed")


def test_a_script_starts_after_the_prompts_examples(running):
    code = "{'reward': 1, 'said': [chat(url, 'steps', 'Example.', 'Go', *more) for more in ([], ['One.', 'On'])]}"
    assert run(running, "mine", code=code)["said"] == ["One.", "Two."]


def test_export_has_the_conversation_that_the_model_saw(running, module_project):
    module_project.write("talk.jsonl", [run(running, "mine", code="chat(url, 'steps', say('steps'), 'More') and 1")])
    module_project.run("ng_export", "talk.jsonl")
    messages = json.loads((module_project.folder / "talk_sft.jsonl").read_text())["messages"]
    expected = [("user", "steps"), ("assistant", "One."), ("user", "More"), ("assistant", "Two.")]
    assert [(message["role"], message["content"]) for message in messages] == expected


LEAVER = """
    import http.client, os, socket, struct, time, urllib.parse

    def solve(task, base_url):
        url = urllib.parse.urlsplit(base_url)
        line = http.client.HTTPConnection(url.netloc)
        line.request("POST", f"{url.path}/responses", '{"input": "first"}')
        line.getresponse().read()
        line.request("POST", f"{url.path}/responses", '{"input": "slow"}')
        while not os.path.exists("asked"):
            time.sleep(0.02)
        line.sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", task["reset"], 0))
        line.close()
        return 0.5
"""


@pytest.mark.parametrize(("reset", "outcome"), [(True, "connection_lost"), (False, "call_abandoned")])
def test_a_call_that_is_reset_or_given_up_is_no_reward(project, upstream, reset, outcome):
    done = threading.Event()

    def hold_the_slow_one(seen):
        if seen.body["input"] == "slow":
            project.write("asked", "")
            done.wait(60)

    upstream.behave = hold_the_slow_one
    project.write("mine.py", LEAVER)
    config = {
        "model": {"responses_api_models": upstream.model()},
        "mine": agent("python_agent", function="mine.py:solve"),
    }
    reply = run(project.start_mesh(config), "mine", reset=reset)
    done.set()
    assert (reply["error"]["type"] if "error" in reply else reply["reward"]) == outcome


def test_a_function_that_blocks_holds_up_no_other_rollout(running, module_project):
    with ThreadPoolExecutor(1) as pool:
        blocked = pool.submit(run, running, "mine", code="say('hi') and block()")
        wait_for((module_project.folder / "blocking").exists)
        assert run(running, "mine", code="len(say('hi'))")["reward"] == 2
        module_project.write("released", "")
        assert blocked.result()["reward"] == 0.25


def test_endpoints_take_turns_and_a_dead_one_costs_nothing(running, far):
    before = [episodes_of(side) for side in far]
    scored = [run(running, "remote", reply={"reward": 0.5}) for _ in range(6)]
    assert [(one["reward"], one["response"]["output"][0]["content"][0]["text"]) for one in scored] == [(0.5, "hi")] * 6
    assert [episodes_of(side) - count for side, count in zip(far, before, strict=True)] == [3, 3]
    path, headers, body = (getattr(far[0].seen[-1], name) for name in ("path", "headers", "body"))
    assert (path, headers["authorization"]) == ("/generate_episode", "Bearer theirs-alone")
    assert body.keys() == {"task", "task_id", "rollout_idx", "inference_api_url", "is_validation", "config"}
    assert ":" not in body["task_id"]
    assert request(f"{body['inference_api_url']}/models").status == 410


def test_another_trainers_aborted_reply_is_no_answer(project, upstream):
    upstream.behave = lambda seen: (200, {"model_output": {"text": "<answer>7", "finish_reason": "abort"}}, {})
    config = {"env": {"resources_servers": {"exact_answer": {}}}}
    config["agent"] = agent("simple_agent", model_server=None, resources_server="env")
    body = {"task": row(expected_answer=7), "task_id": "t", "rollout_idx": 0, "inference_api_url": upstream.origin}
    assert "ended with 'abort'" in request(f"{project.start_mesh(config).url('agent')}/generate_episode", body).text


def test_an_rllm_episode_has_its_rewards_on_the_last_steps(running):
    trajectories = [
        {"name": name, "reward": None, "steps": [{"reward": reward}]} for name, reward in (("solver", 0), ("judge", 1))
    ]
    episode = {"trajectories": trajectories, "termination_reason": "max_turns_exceeded", "metrics": {"judge_acc": 1}}
    scored = run(running, "remote", "?episode=true", reply={"episode": episode})
    assert (scored["reward"], scored["termination"], scored["metrics"]) == (1, "max_steps", {"judge_acc": 1})
    assert [(t["role"], t["reward"]) for t in scored["episode"]["trajectories"]] == [("solver", 0), ("judge", 1)]


def test_retry_limit_is_the_runners_budget_and_an_error_episode_is_no_reward(running, module_project, far):
    broken = {"trajectories": [{"reward": 0}], "termination_reason": "error", "info": {"error": {"message": "at URL"}}}
    replies = [{"reply": {"episode": broken}}, {"reply": {"detail": "down"}, "status": 500}, {"reply": 1}]
    module_project.write("in.jsonl", [row(**reply) for reply in replies])
    before = sum(episodes_of(side) for side in far)
    module_project.collect("+agent_name=remote", "+max_attempts=9", via=running, status=1)
    assert sum(episodes_of(side) for side in far) - before == 2 + 2 + 1
    assert [record["reward"] for record in module_project.records()] == [1]
    first, second = (failure["error"]["message"] for failure in module_project.failures())
    assert first.endswith("~***/v1")
    assert "down" in second


def test_the_example_on_the_agents_sdk(project):
    call = {"tool_calls": [{"name": "multiply", "arguments": {"a": 6, "b": 7}}]}
    scripts = [{"when": "stray", "replies": [{"tool_calls": [{"name": "divide"}]}]}]
    example = REPOSITORY / "agent_servers/python_agent/configs/agents_sdk.yaml"
    model = {"responses_api_models": {"mock_model": {"replies": [call, {"echo": True}], "scripts": scripts}}}
    project.write("mesh.yaml", {"config_paths": [str(example)], "policy_model": model})
    project.write("in.jsonl", [{"question": question, "answer": "42"} for question in ("6 * 7?", "6 * 7!", "stray")])
    project.collect()
    assert [record["reward"] for record in project.records()] == [1, 1, 0]


def test_a_missing_function_is_named_at_the_start(project):
    project.write("mine.py", AGENT)
    model = {"responses_api_models": {"mock_model": {}}}
    project.write("mesh.yaml", {"model": model, "mine": agent("python_agent", function="mine.py:slove")})
    project.prompts(1)
    assert "mine.py has no function 'slove'; did you mean 'solve'?" in project.collect(status=2).output
