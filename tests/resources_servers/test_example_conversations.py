import pytest

import rollmesh
from resources_servers.example_recall.app import Recall, RecallConfig

PETS = {"pets": {"dog": "Max", "cat": "Zoe"}, "asked": "cat"}


@pytest.mark.parametrize(("replies", "reward"), [(["OK", "Zoe."], 1), (["OK", "Max or Zoe"], 0), (["Zoe", ""], 0)])
def test_recall_rewards_the_first_name_of_the_second_reply(replies, reward):
    assert rollmesh.rehearse(Recall, task=PETS, replies=replies).reward == reward


def test_recall_gives_nothing_for_a_guess_before_the_question():
    assert rollmesh.rehearse(Recall, task=PETS, replies=["Zoe"], max_steps=1).reward == 0


def test_recall_holds_whole_households_out():
    train, held_out = (
        {frozenset(task["pets"].items()) for task in Recall.generate_tasks(RecallConfig(), split)}
        for split in ("train", "validation")
    )
    assert (len(held_out), train & held_out) == (128, set())


def order(**fields):
    return {"tool_calls": [{"name": "place_order", "arguments": {"drink": "chai", "size": "small", **fields}}]}


@pytest.mark.lifecycle
def test_the_customer_is_another_model_and_only_the_placed_order_counts(project):
    barista = ["What would you like?", order(milk="camel"), order(milk="oat")]
    customer = {"replies": ["A small chai with oat milk."], "scripts": []}
    models = {
        "policy_model": {"responses_api_models": {"mock_model": {"replies": barista}}},
        "customer": {"responses_api_models": {"mock_model": customer}},
    }
    shipped = ["resources_servers/example_simulated_user/configs/example_simulated_user.yaml"]
    project.write("mesh.yaml", {"config_paths": shipped, **models, "cafe": {"user_model_server": "customer"}})
    project.write("in.jsonl", [{"drink": "chai", "size": "small", "milk": milk} for milk in ("oat", "soy")])
    project.collect()
    right, wrong = project.records()
    assert (right["reward"], wrong["reward"], wrong["placed"]["milk"]) == (1, 0, "oat")
    assert right["response"]["output"][3] == {"type": "message", "role": "user", "content": customer["replies"][0]}

    project.collect("+customer.replies=['']", "+overwrite=true", status=1)
    assert ["reply is empty" in failure["error"]["message"] for failure in project.failures()] == [True, True]
