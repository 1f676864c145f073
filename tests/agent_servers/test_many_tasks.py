"""Mixed datasets, and tools from further servers."""

import pytest

from tests.support.project import CALL_WEATHER, gauge, request, wait_for

SEARCH = {"tool_calls": [{"name": "search", "arguments": {"query": "lighthouse"}}]}
ROWS = [
    {"prompt": "weather", "agent_ref": {"type": "responses_api_agents", "name": "weather_agent"}},
    {"prompt": "weather", "data_source": "weather", "agent_ref": None},
    {"prompt": "quiz", "data_source": "exact_answer", "answer": "7"},
    {"prompt": "quiz", "Data Source": "quiz_agent", "answer": "8"},
    {"prompt": "quiz", "data_source": "trivia", "answer": "7"},
]


def agent(resources, **fields):
    return {
        "responses_api_agents": {"simple_agent": {"model_server": "model", "resources_server": resources, **fields}}
    }


CONFIG = {
    "model": {
        "responses_api_models": {
            "mock_model": {
                "replies": [CALL_WEATHER, "Cold."],
                "scripts": [
                    {"when": "quiz", "replies": ["<answer>7</answer>"]},
                    {"when": "look", "replies": [SEARCH, CALL_WEATHER, "<answer>7</answer>"]},
                ],
            }
        }
    },
    "weather": {"resources_servers": {"example_simple_weather": {}}},
    "quiz": {"resources_servers": {"exact_answer": {}}},
    "weather_agent": agent("weather"),
    "quiz_agent": agent("quiz", tool_servers=["weather"]),
}


@pytest.fixture(scope="module")
def running(module_project):
    more = {
        "search": {"resources_servers": {"google_search": {}}},
        "quiz_agent": agent("quiz", tool_servers=["search", "weather"]),
    }
    router = {"responses_api_agents": {"multi_task_agent": {"data_sources": {"trivia": "quiz_agent"}}}}
    return module_project.start_mesh(CONFIG | more | {"router": router})


def by_agent(project):
    return {
        key: (own["expected"], own["scored"], own["mean_reward"]) for key, own in project.metrics()["agents"].items()
    }


def test_the_multi_task_agent(running, module_project):
    module_project.write("in.jsonl", ROWS)
    assert "quiz_agent" in module_project.collect("+agent_name=router", via=running).stdout
    assert [record["agent_ref"]["name"] for record in module_project.records()] == ["weather_agent"] * 2 + [
        "quiz_agent"
    ] * 3
    assert by_agent(module_project) == {"quiz_agent": (3, 3, pytest.approx(2 / 3)), "weather_agent": (2, 2, 1)}
    refused = request(
        f"{running.url('router')}/run", {"responses_create_params": {"input": "?"}, "data_source": "quizz"}
    )
    assert (refused.status, "did you mean 'quiz'" in refused.text) == (422, True)


def test_the_collector_routes_by_itself_and_a_row_without_an_agent_can_be_mended(project):
    project.write("mesh.yaml", CONFIG)
    project.write("in.jsonl", ROWS)
    assert "quiz" not in project.collect("+limit=2").stderr
    project.collect("+agent_name=multi_task_agent", status=1)
    [failure] = project.failures()
    assert (failure["line"], "'trivia' names no agent" in failure["error"]["message"]) == (5, True)
    project.write("in.jsonl", [*ROWS[:4], ROWS[2]])
    project.collect()
    assert by_agent(project) == {"quiz_agent": (3, 3, pytest.approx(2 / 3)), "weather_agent": (2, 2, 1)}


def test_tool_servers_add_their_tools_to_another_environments_task(running):
    scored = request(
        f"{running.url('quiz_agent')}/run", {"responses_create_params": {"input": "look"}, "expected_answer": "7"}
    ).json
    found, weather = (item["output"] for item in scored["response"]["output"] if "output" in item)
    assert (scored["reward"], "lighthouse" in found.lower(), "Oslo" in weather) == (1, True, True)
    assert [tool["name"] for tool in scored["response"]["tools"]] == ["browse", "search", "get_weather"]
    wait_for(
        lambda: gauge(running.url("search"), "sessions_open") + gauge(running.url("weather"), "sessions_open") == 0
    )
