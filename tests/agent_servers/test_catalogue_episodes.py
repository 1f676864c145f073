"""What is trained on when another part is played by the policy's own server."""

import pytest

from tests.support.catalogues import interpreter_with
from tests.support.catalogues.playing import DUEL, play, tasks_of

pytestmark = [pytest.mark.catalogues, pytest.mark.timeout(900)]

SELF_GRADED = """
    from inspect_ai import Task, task
    from inspect_ai.dataset import Sample
    from inspect_ai.model import get_model
    from inspect_ai.scorer import Score, scorer

    @scorer(metrics=[])
    def asking():
        async def score(state, target):
            await get_model().generate("say blue")
            return Score(value=1)
        return score

    @task
    def self_graded():
        return Task([Sample("say red", id="red")], scorer=asking())
"""


def agent(library, **fields):
    common = {"python": str(interpreter_with(library)), "model_server": "model", "validation_fraction": 0}
    return {"responses_api_agents": {f"{library}_agent": common | fields}}


@pytest.fixture(scope="module")
def running(module_project, guesser):
    module_project.env["HOME"] = str(module_project.folder)
    module_project.write("duel.py", DUEL)
    module_project.write("graded.py", SELF_GRADED)
    config = {
        "model": {"responses_api_models": {"transformers_model": {"model_name": str(guesser), "max_new_tokens": 50}}},
        "duel": agent("verifiers", taskset="duel.py", other_models={"crowd": "model"}, max_tasks=2),
        "graded": agent("inspect", task="graded.py@self_graded", other_models={"grader": "model"}),
    }
    return module_project.start_mesh(config)


def test_each_of_the_policys_seats_in_verifiers_has_its_own_tokens_only(running):
    played = play(running, "duel", tasks_of(running, "duel", "train")["0"], "?episode=true")
    assert played.get("reward") == 1, played
    assert played["metrics"] == {"first/payoff": 1, "second/payoff": -1}
    trajectories = played["episode"]["trajectories"]
    assert [(t["role"], t["reward"]) for t in trajectories] == [("second", -1), ("first", 1)]
    turns = [[turn["exchange"] for s in t["payload"]["sequences"] for turn in s["turns"]] for t in trajectories]
    # The crowd spoke third.
    assert turns == [[1], [0, 2]]
    trained = sum(sum(s["loss_mask"]) for t in trajectories for s in t["payload"]["sequences"])
    assert trained == played["response"]["usage"]["output_tokens"]


def test_a_policy_that_grades_itself_in_inspect_has_its_answers_tokens_only(running):
    played = play(running, "graded", tasks_of(running, "graded", "train")["red"], "?episode=true")
    assert played.get("reward") == 1, played
    [trajectory] = played["episode"]["trajectories"]
    [sequence] = trajectory["payload"]["sequences"]
    assert len(sequence["turns"]) == 1
    assert sum(sequence["loss_mask"]) == played["response"]["usage"]["output_tokens"]
    assert played["response"]["last_call"]["messages"] == [{"role": "user", "content": "say red"}]
