"""A function that reaches other models, and its environment's tools and verifier."""

import pytest

from tests.support.project import gauge, request, wait_for

AGENT = """
    import json, urllib.request

    def chat(url, text, **fields):
        body = json.dumps({"messages": [{"role": "user", "content": text}], **fields}).encode()
        with urllib.request.urlopen(f"{url}/chat/completions", body) as reply:
            return json.load(reply)["choices"][0]["message"]

    def solve(task, base_url, mesh):
        def add(text="add"):
            [call] = chat(base_url, text, tools=mesh.chat_tools)["tool_calls"]
            return mesh.call_tool(call["function"]["name"], call["function"]["arguments"])

        say = lambda text: chat(base_url, text)["content"]
        return eval(task["code"], globals() | locals())

    def swallow(call):
        try:
            call()
        except Exception:
            return 0
"""
ENVIRONMENT = """
    from ng_core import Environment, Verdict, tool

    class Sum(Environment):
        total = 0

        @tool
        def add(self, amount: int):
            self.total += amount
            self.reward_turn(0.25)
            return self.total

        @tool
        def crash(self): raise RuntimeError("a bug")

        def verify(self, response):
            return Verdict(reward=response.final_text == str(self.total), total=self.total)
"""
SCRIPTS = [
    {"when": "overflow", "replies": [{"error": "context_length_exceeded"}]},
    {"when": "add", "replies": [{"tool_calls": [{"name": "add", "arguments": {"amount": 2}}]}]},
    {"when": "fumble", "replies": [{"tool_calls": [{"name": "add", "arguments": "{"}]}]},
]


@pytest.fixture(scope="module")
def running(module_project):
    module_project.write("agent.py", AGENT)
    module_project.write("env.py", ENVIRONMENT)
    helper = {"replies": ["Try 0."], "scripts": [{"when": "fail", "replies": [{"error": "upstream_rejected"}]}]}
    fields = {"function": "agent.py:solve", "model_server": "model", "resources_server": "env"}
    config = {
        "model": {"responses_api_models": {"mock_model": {"scripts": SCRIPTS}}},
        "helper": {"responses_api_models": {"mock_model": helper}},
        "env": {"resources_servers": {"sum": {"entrypoint": "env.py"}}},
        "agent": {"responses_api_agents": {"python_agent": fields | {"other_models": ["helper"]}}},
    }
    return module_project.start_mesh(config)


@pytest.fixture
def play(running):
    yield (
        lambda code: (
            request(f"{running.url('agent')}/run", {"responses_create_params": {"input": "task"}, "code": code}).json
        )
    )
    wait_for(lambda: gauge(running.url("env"), "sessions_open") == gauge(running.url("helper"), "traces_open") == 0)


def test_the_answer_is_scored_in_the_session_that_the_tools_changed(play):
    row = play("[add(), say('Again.'), say(add())][-1]")
    assert (row["total"], row["turn_rewards"]) == (4, [0.25, 0, 0.25, 1])
    kinds = ["function_call", "function_call_output", "message"]
    assert [item["type"] for item in row["response"]["output"]] == kinds * 2
    assert [item["output"] for item in row["response"]["output"] if "output" in item] == ["2", "4"]


def test_the_models_mistakes_are_results(play):
    row = play(
        "dict(reward=0, results=[add('fumble'), mesh.call_tool('verify'), mesh.call_tool('add', {'amount': 'x'})])"
    )
    assert [
        word in result for word, result in zip(("JSON", "unknown tool", "amount"), row["results"], strict=True)
    ] == [True] * 3


def test_answers_can_be_tried_until_a_tool_has_changed_the_environment(play):
    row = play("dict(tried=[mesh.verify(say(text))['reward'] for text in '10'], answer=say('1'))")
    assert (row["tried"], row["reward"]) == ([0, 1], 0)
    assert play("mesh.verify(say(add()))")["total"] == 2
    error = play("[mesh.verify(say(add())), '2'][-1]")["error"]
    assert "closed this rollout's session; return its reward" in error["message"]


def test_another_model_is_no_part_of_the_episode(play):
    row = play("[say('1'), chat(mesh.base_url('helper'), 'Help.'), chat(mesh.base_url('model'), '0')['content']][-1]")
    assert [item["content"][0]["text"] for item in row["response"]["output"]] == ["1", "0"]
    assert row["reward"] == 1
    assert "did you mean 'helper'" in play("mesh.base_url('helpers')")["error"]["message"]


@pytest.mark.parametrize(
    ("call", "kind", "server"),
    [
        ("mesh.base_url('helpers')", "agent_error", "agent"),
        ("mesh.call_tool('crash')", "environment_error", "env"),
        ("chat(mesh.base_url('helper'), 'fail')", "upstream_rejected", "helper"),
    ],
)
def test_a_failure_is_not_scored_whatever_the_function_catches(play, call, kind, server):
    for code in (f"[say('0'), swallow(lambda: {call})][-1]", f"[say('0'), {call}]"):
        error = play(code)["error"]
        assert (error["type"], error["server"]) == (kind, server)


def test_results_follow_their_own_turn(play):
    output = play("[add(), add(), say('4')][-1]")["response"]["output"]
    assert [item["type"] for item in output] == ["function_call", "function_call_output"] * 2 + ["message"]


def test_a_tool_that_does_not_exist_changes_nothing(play):
    assert play("[mesh.call_tool('invented'), mesh.verify(say('1')), say('0')][-1]")["reward"] == 1


def test_an_answer_is_cut_if_its_own_reply_was(play):
    cut = "chat(base_url, '1 and more', max_tokens=1)['content']"
    for code, ending in ((f"[{cut}, say('0')][0]", "max_output_tokens"), (f"[say('0'), {cut}][0]", "completed")):
        row = play(code)
        assert (row["termination"], row["response"]["status"] == "completed") == (ending, ending == "completed")


def test_an_exception_counts_as_giving_up_only_until_the_code_has_got_past_a_full_context(play):
    overflow = "swallow(lambda: say('overflow'))"
    assert play(f"[say('0'), {overflow}, 1 / 0]")["termination"] == "context_length"
    assert play(f"[{overflow}, say('0'), 1 / 0]")["error"]["type"] == "agent_error"
