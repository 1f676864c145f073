"""Solvers and a judge, in our mesh and for rLLM's trainer."""

import pytest

from tests.support.project import gauge, request, wait_for
from tests.support.upstream import Upstream

ENVIRONMENT = """
    import itertools
    from ng_core import Environment, Verdict, tool

    tickets = itertools.cycle("AB")

    class Tickets(Environment):
        ticket = None

        @tool
        async def draw(self):
            self.ticket = next(tickets)
            return self.ticket

        def verify(self, response):
            return Verdict(reward=self.ticket == self.task.wins, extracted_answer=f"{self.ticket}\\n3. mine")
"""
PICKS = {"first": "<answer>1</answer>", "second": "<answer> 2 </answer>", "zero": "<answer>0</answer>", "none": "1"}


@pytest.fixture(scope="module")
def running(module_project):
    module_project.write("env.py", ENVIRONMENT)
    scripts = [{"when": f"{name}\n\nThese answers", "replies": [reply]} for name, reply in PICKS.items()]
    scripts += [{"when": "long\n\nThese", "replies": [{"error": "context_length_exceeded"}]}]
    scripts += [{"when": "These answers", "replies": [{"echo": True}]}]
    model = {"scripts": scripts, "replies": [{"tool_calls": [{"name": "draw"}]}, "Drawn."]}
    config = {
        "model": {"responses_api_models": {"mock_model": model}},
        "env": {"resources_servers": {"tickets": {"entrypoint": "env.py"}}},
        "agent": {"responses_api_agents": {"solver_judge": {"model_server": "model", "resources_server": "env"}}},
    }
    return module_project.start_mesh(config)


def run(running, prompt):
    return request(
        f"{running.url('agent')}/run?episode=true", {"responses_create_params": {"input": prompt}, "wins": "A"}
    ).json


@pytest.mark.parametrize(
    ("prompt", "picked"), [("first", 1), ("second", 2), ("zero", None), ("none", None), ("long", None)]
)
def test_the_judge_earns_the_reward_of_its_pick(running, prompt, picked):
    scored = run(running, prompt)
    solvers = [solver["reward"] for solver in scored["solvers"]]
    reward = solvers[picked - 1] if picked else 0
    assert sorted(solvers) == [0, 1]
    assert (scored["picked"], scored["reward"], scored["metrics"]) == (
        picked,
        reward,
        {"solver_acc": 0.5, "judge_acc": reward},
    )
    roles = [(t["role"], t["reward"]) for t in scored["episode"]["trajectories"]]
    assert roles == [("solver", solvers[0]), ("solver", solvers[1]), ("judge", reward)]
    wait_for(lambda: gauge(running.url("env"), "sessions_open") == 0)


def test_the_judge_sees_the_problem_and_one_line_for_each_answer(running):
    lines = run(running, "the problem")["response"]["output"][0]["content"][0]["text"].splitlines()
    assert lines[0] == "the problem"
    assert [line for line in lines if line[:1].isdigit()] in (
        ["1. A 3. mine", "2. B 3. mine"],
        ["1. B 3. mine", "2. A 3. mine"],
    )


def test_a_collection_reports_both_accuracies(running, module_project):
    module_project.write("in.jsonl", [{"prompt": "none", "wins": "A"}] * 2)
    assert "solver_acc" in module_project.collect(via=running).stdout
    assert module_project.metrics()["metrics"] == {"judge_acc": 0, "solver_acc": 0.5}


def test_rllms_trainer_gets_an_episode_with_all_that_its_parser_needs(running):
    output = {"text": "<answer>1</answer>", "content": "<answer>1</answer>", "reasoning": "", "tool_calls": []}
    output |= {"prompt_ids": [1, 2], "completion_ids": [3], "logprobs": [-0.5], "finish_reason": "stop"}
    with Upstream() as trainer:
        trainer.behave = lambda seen: (200, {"model_output": output}, {})
        body = {
            "task": {"question": "Draw.", "wins": None},
            "task_id": "t7",
            "rollout_idx": 2,
            "inference_api_url": f"{trainer.origin}/v1",
        }
        episode = request(f"{running.url('agent')}/generate_episode", body).json["episode"]
    assert {seen.path for seen in trainer.seen} == {"/v1/model_response"}
    assert trainer.seen[0].body["extra_params"]["tools"][0]["function"]["name"] == "draw"
    assert (episode["id"], episode["task"], episode["is_correct"]) == ("t7:2", body["task"], True)
    assert [(t["name"], t["reward"], t["task"]) for t in episode["trajectories"]] == [("solver", 1, None)] * 2 + [
        ("judge", 1, None)
    ]
    [step] = episode["trajectories"][0]["steps"]
    assert (step["prompt_ids"], step["response_ids"], step["logprobs"], step["reward"]) == ([1, 2], [3], [-0.5], 1)
    assert step.keys() >= {
        "chat_completions",
        "observation",
        "thought",
        "action",
        "model_response",
        "done",
        "mc_return",
        "advantage",
    }
