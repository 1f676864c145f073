"""An environment's own turns, in one process. `tests/rollmesh/collect/test_conversations.py` has them on servers."""

import json
from typing import ClassVar

import pytest

import rollmesh
from agent_servers.transcript import Transcript
from ng_core import Environment, Response, ToolError, Verdict, tool
from ng_core.protocol.conversation import EnvironmentTurn


def call(*names, **arguments):
    return {"tool_calls": [{"name": name, "arguments": arguments} for name in names]}


def said(rehearsal):
    return [(item.role, item.content) for item in rehearsal.response.output if item.is_environments_message]


def results(rehearsal):
    return [item.output for item in rehearsal.response.output if item.type == "function_call_output"]


class Guess(Environment):
    won = False

    def opening_turn(self):
        return "Guess my number."

    async def user_turn(self, response):
        if response.final_text == "stop":
            return None
        guess = int(response.final_text)
        if guess == self.task.secret:
            self.won = True
            self.end_episode()
            return [{"role": "user", "content": "Right."}]
        self.reward_turn(-0.25)
        return "Higher." if guess < self.task.secret else "Lower."

    def verify(self, response):
        return Verdict(reward=self.won, cut=response.is_cut, last=response.final_text)


def test_the_environment_speaks_first_answers_and_rewards_each_turn():
    played = rollmesh.rehearse(Guess, task={"secret": 3}, replies=["1", "5", "3"])
    assert [text for _, text in said(played)] == ["Guess my number.", "Higher.", "Lower.", "Right."]
    assert played.verdict.model_dump() == {"reward": 0.5, "turn_rewards": [-0.25, -0.25, 1], "cut": False, "last": "3"}
    assert played.termination == "completed"


def test_none_ends_the_episode_and_a_limit_cuts_it():
    stopped = rollmesh.rehearse(Guess, task={"secret": 3}, replies=["1", "stop"])
    assert (stopped.termination, stopped.verdict.cut, stopped.verdict.turn_rewards) == ("completed", False, [-0.25, 0])
    limited = rollmesh.rehearse(Guess, task={"secret": 3}, replies=["1", "2"], max_steps=2)
    assert (limited.termination, limited.verdict.cut, limited.reward) == ("max_steps", True, -0.5)
    assert rollmesh.rehearse(Guess, task={"secret": 3}, replies=["1", "3"], max_steps=2).termination == "completed"


def test_a_turn_without_a_message_does_not_repeat_the_one_before():
    earlier = [{"role": "assistant", "content": "3"}, {"role": "user", "content": "Again."}]
    assert Response(output=[*earlier, {"type": "reasoning"}]).final_text == ""
    assert Response(output=earlier).final_text == "3"
    transcript = Transcript({"input": "Guess."})
    transcript.add_turn({"output": earlier[:1]})
    transcript.add_environment_turn(EnvironmentTurn(messages=earlier[1:]))
    transcript.add_turn({"output": []})
    assert Response.model_validate(transcript.response()).final_text == ""


class Shop(Environment):
    bought = 0

    @tool
    def buy(self):
        self.bought += 1
        self.reward_turn(0.5)
        return "bought"

    @tool
    def leave(self):
        self.end_episode()
        return "bye"

    def verify(self, response):
        return Verdict(reward=0, cut=response.is_cut)


def test_a_tool_ends_the_episode_and_later_calls_of_that_reply_are_not_run():
    played = rollmesh.rehearse(Shop, task={}, replies=[call("nothing"), call("buy", "leave", "buy")])
    assert results(played)[1:3] == ["bought", "bye"]
    assert "has ended" in results(played)[3]
    assert (played.environment.bought, played.verdict.cut, played.verdict.turn_rewards) == (1, False, [0, 0.5])


class Choosy(Shop):
    def tools_for_rollout(self):
        return self.task.offered

    def call_tool(self, name, arguments):
        if arguments["n"] < 0:
            raise ToolError("too low")
        return {name: arguments["n"] * 2}


def test_a_rollout_gets_the_tools_that_are_chosen_for_it():
    double = {"name": "double", "parameters": {"properties": {"n": {"type": "integer"}}, "required": ["n"]}}
    replies = [call("buy"), call("double", n=4), call("double", n="x"), call("double", n=-1), call("leave")]
    played = rollmesh.rehearse(Choosy, task={"offered": ["leave", double]}, replies=replies)
    withheld, doubled, mistyped, refused, _ = results(played)
    assert json.loads(withheld) == {"error": "unknown tool 'buy'; the tools are: leave, double"}
    assert (json.loads(doubled), json.loads(refused)) == ({"double": 8}, {"error": "too low"})
    assert "bad arguments" in mistyped
    with pytest.raises(rollmesh.MeshError, match="no tool 'bye'"):
        rollmesh.rehearse(Choosy, task={"offered": ["bye"]}, replies=["Hello."])


@pytest.mark.parametrize(
    ("answer", "problem"),
    [
        (7, "must return text"),
        ([], "one or more messages"),
        ([{"role": "assistant", "content": "I win."}], "role must be one of"),
        ([{"role": "user"}], "content must be text"),
        (ToolError("no tool"), "user_turn raised ToolError"),
    ],
)
def test_a_turn_that_is_none_fails_the_rollout(answer, problem):
    class Broken(Shop):
        def user_turn(self, response):
            if isinstance(answer, Exception):
                raise answer
            return answer

    with pytest.raises(rollmesh.MeshError, match=problem):
        rollmesh.rehearse(Broken, task={}, replies=["Hello."])


def test_turn_rewards_that_a_replay_would_lose_or_that_are_given_twice_are_refused():
    class Stateless(Shop):
        stateless = True

    class Twice(Shop):
        def verify(self, response):
            return Verdict(reward=0, turn_rewards=[0, 0])

    for environment, problem in ((Stateless, "remove `stateless"), (Twice, "either with reward_turn")):
        with pytest.raises(rollmesh.MeshError, match=problem):
            rollmesh.rehearse(environment, task={}, replies=[call("buy"), "Done."])


def test_a_tool_or_an_attribute_with_a_hooks_name_stays_what_it_is():
    class Earlier(Environment):
        opening_turn: list = []  # noqa: RUF012
        tools_for_rollout: ClassVar = 3

        @tool
        def user_turn(self):
            self.opening_turn.append(1)
            return len(self.opening_turn)

        @tool
        def end_episode(self):
            return "still here"

        def verify(self, response):
            return 1

    for _ in range(2):
        played = rollmesh.rehearse(Earlier, task={}, replies=[call("user_turn"), call("end_episode"), "Done."])
        assert (results(played), played.response.final_text) == (["1", "still here"], "Done.")
