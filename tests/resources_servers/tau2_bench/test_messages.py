import json

import pytest

from ng_core import Response
from ng_core.protocol.errors import MeshError
from ng_core.protocol.responses import ResponsesRequest
from resources_servers.tau2_bench.messages import (
    judge_reply,
    last_reply,
    responses_request,
    turns_with_calls,
    user_reply,
)

MET = {"expectedOutcome": "polite", "reasoning": "It is.", "metExpectation": True}
USER = {"role": "user", "content": "Help."}


def call(name, arguments="{}"):
    return {"type": "function_call", "call_id": name, "name": name, "arguments": arguments}


def result(name):
    return {"type": "function_call_output", "call_id": name, "output": name.upper()}


def says(text, status="completed"):
    return Response(output=[{"content": text}], status=status)


def test_a_reply_keeps_its_text_and_all_its_calls():
    output = [USER, {"content": "Who?"}, USER, {"content": "Looking."}, call("a"), call("b"), result("a"), result("b")]
    items = Response(output=[*output, call("c"), result("c"), call("cut off")]).output
    turns = [(turn.text, [item.name for item in turn.calls], turn.results) for turn in turns_with_calls(items)]
    assert turns == [("Looking.", ["a", "b"], ["A", "B"]), ("", ["c"], ["C"])]
    assert [last_reply(items[:end]) for end in (2, 3, 8)] == ["Who?", "", ""]


def test_the_users_own_calls_reach_its_model():
    made = {"id": "a", "function": {"name": "a", "arguments": "{}"}}
    messages = [USER, {"role": "assistant", "content": None, "tool_calls": [made]}]
    messages.append({"role": "tool", "tool_call_id": "a", "content": "A"})
    request = responses_request(messages, [{"function": {"name": "a", "parameters": {}}}])
    assert ResponsesRequest.model_validate(request).input == [USER, call("a"), result("a")]
    assert request["tools"][0]["name"] == "a"


def test_the_users_thoughts_are_not_passed_on():
    assert user_reply(says("<think>My zip code is 19122.</think>Hello.")).text == "Hello."


@pytest.mark.parametrize("reply", [says(" "), says("I wa", "incomplete"), Response(output=[call("a", "{")])])
def test_an_unusable_reply_of_the_user_is_a_failure(reply):
    with pytest.raises(MeshError, match="the simulated user failed"):
        user_reply(reply)


def test_the_judges_rulings_may_be_in_a_code_block():
    rulings = {"results": [MET]}
    assert json.loads(judge_reply(says(f"```json\n{json.dumps(rulings)}\n```"), 1)) == rulings


@pytest.mark.parametrize("rulings", ["Fine.", {}, {"results": [MET]}, {"results": [MET, MET | {"metExpectation": 0}]}])
def test_a_judge_that_does_not_rule_on_every_assertion_gives_no_reward(rulings):
    with pytest.raises(MeshError) as caught:
        judge_reply(says(json.dumps(rulings)), 2)
    assert caught.value.type == "judge_unreadable"
