import json
import os
import subprocess
from pathlib import Path

import psutil
import pytest

from tests.support.catalogues import interpreter_with
from tests.support.catalogues.openenv_apps import CLIMB, JAR, SAY_RED, OwnServer
from tests.support.project import alive, free_port, gauge, mesh, wait_for
from tests.support.training import held_out, start_training, step_rows, write_task

pytestmark = [pytest.mark.catalogues, pytest.mark.timeout(1200)]

SHIPPED = "resources_servers/openenv/configs/openenv.yaml"


def calls(*actions, name="step"):
    return [*({"tool_calls": [{"name": name, "arguments": action}]} for action in actions), "I stop."]


def moves(*distances):
    return calls(*({"by": distance} for distance in distances))


def results(record):
    return [item["output"] for item in record["response"]["output"] if item["type"] == "function_call_output"]


def opening(record):
    return json.loads(record["response"]["output"][0]["content"])


SCRIPTS = {
    "climb": moves(2, 2, 2, 2),
    "give up": moves(1),
    "blunder": moves("far", 0, 101, 9),
    "full disk": moves(1, 102),
    "bad observation": moves(1, 103),
    "crash": moves(1, 104),
    "no reward": moves(105),
    "write": ["high", "<think>Two.</think>2", "9"],
    "save": calls({"coins": -1}, {"coins": 1}, {"coins": 2}, name="add"),
    "no database": calls({"coins": 101}, name="add"),
}


@pytest.fixture(scope="module")
def python():
    return interpreter_with("openenv")


@pytest.fixture(scope="module")
def own_server(module_project, python):
    with OwnServer(python, module_project.write("climb/server/app.py", CLIMB).parents[1]) as server:
        yield server


@pytest.fixture(scope="module")
def running(module_project, python, own_server):
    module_project.write("jar/server/app.py", JAR)
    environments = {
        "launched": {"env_path": "climb", "python": str(python), "mistake_pattern": "^illegal move"},
        "jar": {"env_path": "jar", "python": str(python)},
        "by_url": {"env_url": own_server.url},
        "last": {"env_url": own_server.url, "reward": "last", "unfinished_reward": -7, "reply_field": "by"},
    }
    scripts = [{"when": when, "replies": replies} for when, replies in SCRIPTS.items()]
    config = {"model": {"responses_api_models": {"mock_model": {"scripts": scripts}}}}
    for key, fields in environments.items():
        config[key] = {"resources_servers": {"openenv": fields}}
        agent = {"model_server": "model", "resources_server": key, "max_steps": 6}
        config[f"{key}_agent"] = {"responses_api_agents": {"simple_agent": agent}}
    return module_project.start_mesh(config)


@pytest.fixture
def play(running, project):
    def collect(key, *scripts, status=0):
        project.write("in.jsonl", [{"prompt": script, "seed": seed} for seed, script in enumerate(scripts)])
        project.collect(f"+agent_name={key}_agent", via=running, status=status)
        return project.records()

    return collect


@pytest.fixture(scope="module")
def expected(own_server):
    return own_server.play([({"seed": seed}, [{"by": 2}] * 4) for seed in range(12)])


@pytest.mark.parametrize("key", ["launched", "by_url"])
def test_rollouts_at_once_each_get_what_openenvs_own_client_gets(play, expected, key):
    records = play(key, *["climb"] * 12)
    assert [record["reward"] for record in records] == [sum(episode["rewards"]) for episode in expected]
    assert {record["reward"] for record in records} == {4.75, 5.5, 5.75}
    for record, episode in zip(records, expected, strict=True):
        assert record["turn_rewards"] == episode["rewards"]
        heights = [opening(record)["height"], *(json.loads(result)["height"] for result in results(record))]
        assert heights == [observation["height"] for observation in episode["observations"]]


def test_a_launched_environment_draws_by_its_tasks_seed_and_leaves_no_process(play, project, running):
    first = [opening(record)["luck"] for record in play("launched", "climb", "climb")]
    for file in project.folder.glob("out*"):
        file.unlink()
    assert [opening(record)["luck"] for record in play("launched", "climb", "climb")] == first
    assert first[0] != first[1]
    server = psutil.Process(running.instance("launched")["pid"])
    wait_for(lambda: len(alive(server.children(recursive=True))) == 1)


def test_mistakes_are_told_to_the_model_and_take_no_step(play):
    blunder, given_up = play("launched", "blunder", "give up")
    errors = [json.loads(result).get("error") for result in results(blunder)]
    assert "integer" in errors[0] and "you must move" in errors[1] and errors[2:] == ["illegal move: too far", None]
    assert (blunder["reward"], blunder["turn_rewards"], blunder["done"]) == (9, [0, 0, 0, 9], True)
    assert (given_up["reward"], given_up["done"]) == (-0.25, False)


def test_the_environments_faults_are_never_scored(play, project):
    [scored] = play("launched", "full disk", "bad observation", "crash", "no reward", "climb", status=1)
    assert scored["reward"] == 4.75
    errors = [failure["error"] for failure in project.failures()]
    assert [error["type"] for error in errors] == ["environment_error", "environment_error", "state_lost", "no_score"]
    assert "the disk is full" in errors[0]["message"] and "height" in errors[1]["message"]


def test_launching_starts_again_after_its_process_was_killed(play, running):
    [forker] = psutil.Process(running.instance("launched")["pid"]).children()
    forker.kill()
    assert [record["reward"] for record in play("launched", "climb")] == [5.5]


def test_a_reply_can_be_the_action(play):
    written, stuck = play("last", "write", "climb")
    assert (written["reward"], written["step_rewards"]) == (11, [-0.25, 11])
    assert "the action is not valid" in written["response"]["output"][2]["content"]
    assert (stuck["reward"], stuck["termination"]) == (-7, "max_steps")


def test_an_mcp_environments_tools_are_offered_by_name(play, project):
    [record] = play("jar", "save", "no database", status=1)
    assert results(record) == ['{"error":"only adding is allowed"}', "1 coins", "3 coins"]
    assert (record["reward"], opening(record)) == (1, {"metadata": {"goal": "Save 3 coins."}})
    assert "the database was not found" in project.failures()[0]["error"]["message"]


def test_a_slow_model_keeps_its_session_and_a_restart_starts_the_rollout_over(project, python):
    with OwnServer(python, project.write("climb/server/app.py", CLIMB).parents[1]) as server:
        model = {"mock_model": {"replies": moves(2, 2, 2), "delay": 2}}
        running = project.start_mesh(mesh(model, {"openenv": {"env_url": server.url}}))
        project.write("in.jsonl", [{"seed": 0}])
        collector = project.start_collector(via=running)
        wait_for(lambda: gauge(running.url("env"), "sessions_open"))
        wait_for(lambda: any(c.status == "ESTABLISHED" for c in psutil.Process(server.process.pid).net_connections()))
        server.__exit__()
        with server:
            collector.ends_with(0)
    project.assert_each_scored_once(1, reward=5.5)


def test_the_environment_that_openenv_init_writes_runs_by_name_without_a_dataset(project, python):
    # Without uv on its path, it resolves no packages.
    subprocess.run([python.with_name("openenv"), "init", "parrot"], check=True, env={"PATH": ""}, cwd=project.folder)
    actions = [{"message": "abc"}, {"message": "a much longer message"}]
    with OwnServer(python, project.folder / "parrot") as server:
        [expected] = server.play([({}, actions)])
    project.env["PYTHONPATH"] = str(project.folder)
    records = evaluate(project, python, "env_name=parrot", calls(*actions))
    assert [record["reward"] for record in records] == [sum(expected["rewards"])] * 3 == [1.3] * 3


def evaluate(project, python, choice, replies):
    project.write("model.yaml", {"policy_model": {"responses_api_models": {"mock_model": {"replies": replies}}}})
    settings = [f"+openenv.{choice}", f"+openenv.python={python}", "+openenv.validation_size=3"]
    files = [f"+config_paths=[model.yaml,{SHIPPED}]", "+output_jsonl_fpath=out.jsonl"]
    project.run("ng_collect_rollouts", *files, *settings)
    return project.records()


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({}, "choose an environment with env_path, env_name or env_url"),
        ({"env_path": "coding_env"}, "coding_env executes what the model writes"),
        ({"env_path": "broken"}, "No module named 'absent'"),
        ({"env_url": f"http://127.0.0.1:{free_port()}"}, "no OpenEnv environment answers at"),
    ],
)
def test_what_cannot_run_is_refused_at_the_start(project, python, fields, message):
    project.write("coding_env/server/app.py", "")
    project.write("broken/server/app.py", "import absent")
    project.write("mesh.yaml", mesh(resources={"openenv": fields | {"python": str(python)}}))
    project.prompts(1)
    collector = project.start_collector()
    assert collector.process.wait(240) != 0
    assert message in collector.output


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_a_tiny_model_learns_on_generated_tasks(project, python, guesser):
    project.write("say_red/server/app.py", SAY_RED)
    fields = {"env_path": "say_red", "python": str(python), "reply_field": "word", "validation_size": 20}
    config = write_task(project, guesser, max_steps=5, groups_per_step=2, validate_every=5)
    config["env"] = {"resources_servers": {"openenv": fields}}
    del config["agent"]["responses_api_agents"]["simple_agent"]["datasets"]
    project.write("mesh.yaml", config)
    start_training(project).ends_with(0, seconds=1500)
    assert max(row["logprob_abs_diff"] for row in step_rows(project)) < 1e-3
    assert held_out(project)[5] > 0.8 > step_rows(project)[0]["reward_mean"]


GAMES = {
    "grid_world_env": [{"action": move} for move in ["UP", *["DOWN"] * 4, *["RIGHT"] * 4]],
    "connect4_env": [{"column": column} for column in (0, 1, 0, 1, 0, 1, 0)],
    "maze_env": [{"action": move} for move in (1, 1, 3, 3, 0, 2)],
}


@pytest.mark.slow
@pytest.mark.parametrize("name", GAMES)
def test_the_repositorys_environments_give_their_own_rewards(project, python, name):
    if "OPENENV_CHECKOUT" not in os.environ:
        pytest.skip("set OPENENV_CHECKOUT to a clone of meta-pytorch/OpenEnv")
    folder = Path(os.environ["OPENENV_CHECKOUT"], "envs", name)
    records = evaluate(project, python, f"env_path={folder}", calls(*GAMES[name]))
    with OwnServer(python, folder) as server:
        expected = server.play([({"seed": record["seed"]}, GAMES[name]) for record in records])
    assert [record["step_rewards"] for record in records] == [episode["rewards"] for episode in expected]
    assert [record["reward"] for record in records] == pytest.approx([sum(episode["rewards"]) for episode in expected])
    assert all(record["reward"] for record in records)
