"""The three servers of a simulator together, on a corridor whose every number is known."""

import asyncio
import contextlib
import json
import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from urllib.parse import urlsplit

import imageio_ffmpeg
import numpy
import pytest
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from ng_core.client.directory import Directory, ServerInstance
from ng_core.client.mesh import Mesh
from ng_core.modeling.action_policy import ActionPolicy, Blueprint
from ng_core.protocol.arrays import pack, unpack
from ng_core.protocol.episode import Episode
from ng_core.protocol.errors import MeshError
from tests.support.neighbour import neighbours_socket
from tests.support.project import gauge, request, wait_for
from tests.support.robots import corridor
from trainer_server.data.bulk import fetch_bulk, join_bulk


@pytest.fixture(scope="module")
def running(module_project):
    model, agent = {"entrypoint": "networks.py:Obedient", "chunk_size": 2}, {"num_envs": 3, "rollout_steps": 5}
    config = corridor(module_project, {"max_episode_steps": 6, "max_envs": 4}, model, agent | {"video_dir": "videos"})
    return module_project.start_mesh(config)


def run(running, instruction, query="", **row):
    row |= {"responses_create_params": {"input": instruction, **row.pop("params", {})}}
    return request(f"{running.url('agent')}/run{query}", {"seed": 3} | row)


def arrays_from(url, path, body, headers):
    with contextlib.closing(HTTPConnection(url.removeprefix("http://"), timeout=60)) as connection:
        connection.request("POST", path, body if isinstance(body, bytes) else json.dumps(body), headers)
        reply = connection.getresponse()
        assert (reply.status, reply.headers["content-type"]) == (200, "application/octet-stream")
        return unpack(reply.read())


def transitions(reply):
    return [trajectory.payload.read() for trajectory in Episode.model_validate(reply.json["episode"]).trajectories]


def test_evaluation_plays_one_episode_in_each_environment_and_films_the_first(running):
    row = run(running, "go right").json
    assert (row["returns"], row["reward"], row["termination"]) == ([6, 6, 5], 17 / 3, "max_steps")
    assert row["metrics"] == {"episode_steps": 17 / 3, "success_rate": 1}
    _, *frames = imageio_ffmpeg.read_frames(row["video"])
    assert [round(frame[0] / 10) - 10 for frame in frames] == [-2, -1, 0, 1, 2, 3, 4]
    assert run(running, "go left").json["metrics"]["success_rate"] == 0


def test_only_a_truncation_is_valued_and_at_its_true_last_observation(running):
    short, exact, early = transitions(run(running, "go right", "?episode=true"))
    # Out of time at place 4, and after the reset cut by rollout_steps there again.
    assert short["state"].ravel().tolist() == short["value"].tolist() == [-2, 0, 2, 0, 2]
    assert (short["truncated"].tolist(), short["final_value"].tolist()) == ([0, 0, 1, 0, 1], [0, 0, 4, 0, 4])
    assert not short["terminated"].any()
    # The goal and the limit at once are a termination.
    assert (exact["terminated"][2], exact["truncated"][2], exact["final_value"][2]) == (True, False, 0)
    # The rest of a chunk is dropped.
    assert early["steps"].tolist() == early["reward"].tolist() == [2, 2, 1, 2, 2]
    assert early["image.eye"].shape == (5, 9, 12, 3)


def test_a_row_may_set_the_number_of_environments_and_needs_an_instruction(running):
    row = run(running, "go right", num_envs=1).json
    assert (row["returns"], row["video_rewards"]) == ([6], {"seconds": [0.067, 0.133, 0.2], "rewards": [2, 2, 2]})
    assert "has no prompt, and 'env' gives no instruction" in run(running, []).json["error"]["message"]


def test_frames_are_fetched_apart_from_their_episode_and_then_forgotten(running):
    async def fetch(episode):
        agent = ServerInstance(process_name="agent", server_type="responses_api_agents", name="agent", url=url)
        # A page then holds two frames.
        directory = Directory(instances=[agent], max_body_bytes=700, unreachable_timeout=60)
        async with contextlib.aclosing(Mesh(directory)) as mesh:
            await fetch_bulk(mesh, "agent", episode)

    url = running.url("agent")
    whole = transitions(run(running, "go right", "?episode=true"))
    episode = Episode.model_validate(run(running, "go right", "?episode=true&bulk=true").json["episode"])
    payloads = [trajectory.payload for trajectory in episode.trajectories]
    assert [payload.read().keys() | {"image.eye"} for payload in payloads] == [arrays.keys() for arrays in whole]
    assert "image.eye" not in payloads[0].read()
    beyond = {"trajectory": 0, "name": "image.eye", "first": 4, "count": 2}
    assert request(f"{url}/bulk", beyond, {"x-rollout-id": payloads[0].bulk.rollout}).status == 400
    asyncio.run(fetch(episode))
    table = join_bulk(payloads)["image.eye"]
    assert table.dtype == numpy.uint8 and (table == numpy.concatenate([arrays["image.eye"] for arrays in whole])).all()
    assert all(numpy.shares_memory(table, payload.fetched["image.eye"]) for payload in payloads)
    assert gauge(url, "sessions") == 0
    with pytest.raises(MeshError, match="arrays are gone") as lost:
        asyncio.run(fetch(episode))
    assert lost.value.retryable


def test_a_rollouts_seed_fixes_its_actions_and_temperature_0_takes_the_likeliest(running):
    def actions(seed):
        row, url = {"responses_create_params": {"input": "go"}}, f"{running.url('agent')}/run?episode=true"
        return [one["action"].tolist() for one in transitions(request(url, row, {"x-rollout-seed": seed}))]

    assert actions("1") == actions("1") != actions("2")
    assert run(running, "go", params={"temperature": 0}).json["returns"] == [-6] * 3


def test_servers_that_are_given_by_url_get_requests_and_play_the_same(running, project):
    config = corridor(project, agent={"num_envs": 3, "rollout_steps": 5})
    config["env"] = {"resources_servers": {"theirs": {"url": running.url("env")}}}
    config["model"] = {"responses_api_models": {"theirs": {"url": running.url("model")}}}
    row = {"responses_create_params": {"input": "go"}}
    over_sockets, over_requests = (
        request(f"{mesh.url('agent')}/run?episode=true", row, {"x-rollout-seed": "1"}).json["episode"]
        for mesh in (running, project.start_mesh(config))
    )
    assert over_sockets == over_requests


def test_a_socket_answers_as_a_request_does_and_is_guarded_alike(running):
    address = urlsplit(running.url("env"))
    url = f"ws://{address.netloc}/step"
    with connect(url, additional_headers={"x-rollout-id": "nobody"}, proxy=None) as socket:
        for message in (b"\n", "text"):
            socket.send(message)
            reply = json.loads(socket.recv(60))
            assert (reply["status"], reply["error"]["type"]) == (410, "state_lost")
    with pytest.raises(InvalidStatus, match="403"):
        connect(url, origin="http://elsewhere.test", proxy=None)
    with pytest.raises(InvalidStatus, match="404"):
        connect(f"ws://{address.netloc}/docs/static/none.js", proxy=None)
    neighbour = neighbours_socket()
    neighbour.connect((address.hostname, address.port))
    with pytest.raises(InvalidStatus, match="403"):
        connect(url, sock=neighbour)


def test_rollouts_wait_for_room(running):
    with ThreadPoolExecutor(4) as pool:
        assert [row.json["reward"] for row in pool.map(lambda _: run(running, "stay"), range(4))] == [0] * 4
    wait_for(lambda: gauge(running.url("env"), "sessions") == 0)


@pytest.mark.parametrize(("fault", "cause"), [("raise", "the arm fell off"), ("nan", "a reward is not finite")])
def test_a_simulators_bug_is_no_reward(running, module_project, fault, cause):
    videos = set(module_project.folder.glob("videos/*"))
    reply = run(running, "go", reset_options={"fault": fault}).json
    assert (reply["error"]["type"], reply["error"]["server"], "reward" in reply) == ("environment_error", "env", False)
    assert cause in reply["error"]["message"]
    assert set(module_project.folder.glob("videos/*")) == videos
    assert run(running, "stay").json["reward"] == 0


def test_bad_requests(running):
    env, model, mine = running.url("env"), running.url("model"), {"x-rollout-id": "mine"}
    assert request(f"{env}/step", pack({"action": numpy.ones((1, 1, 1), int)}), mine).status == 410
    assert arrays_from(env, "/reset", {"seed": 3}, mine)["state"] == -2
    for reply, message in [
        (request(f"{env}/reset", {"seed": 0}), "X-Rollout-Id"),
        (request(f"{env}/reset", {"seed": 0, "num_envs": 5}, mine), "above max_envs (4)"),
        (request(f"{env}/step", b"\x80\x04K\x01.", mine), "safetensors"),
        (request(f"{env}/step", pack({"action": numpy.ones((2, 1, 1), int)}), mine), "[1, chunk, 1]"),
        (request(f"{env}/step", pack({"action": numpy.full((1, 1, 1), 3)}), mine), "below [3]"),
        (request(f"{model}/act", pack({"state": numpy.ones((1, 1), "f")})), "'image.eye' must be uint8"),
        (request(f"{model}/weights", {"version": 1, "path": "."}), "no safetensors file"),
        (run(running, "go", params={"temperature": 0.5}), "temperature must be 1"),
        (run(running, "go", seed=-1), "seed"),
    ]:
        assert (reply.status, message in reply.text) == (400, True), reply.text
    assert arrays_from(env, "/step", pack({"action": numpy.full((1, 1, 1), 2)}), mine)["state"] == -1
    assert request(f"{env}/close_session", b"", mine).status == 200


def test_an_abandoned_rollout_gives_its_environments_back(project):
    config = corridor(project, {"max_envs": 1, "session_lease": 0.2})
    env = project.start_mesh({"env": config["env"]}).url("env")
    for rollout in ("abandoned", "next"):
        arrays_from(env, "/reset", {"seed": 0}, {"x-rollout-id": rollout})
    assert request(f"{env}/step", b"", {"x-rollout-id": "abandoned"}).json["error"]["type"] == "state_lost"


def test_a_server_that_stops_closes_its_environments(project):
    running = project.start_mesh({"env": corridor(project)["env"]})
    for count in (3, 1):
        arrays_from(running.url("env"), "/reset", {"seed": 0, "num_envs": count}, {"x-rollout-id": "mine"})
    running.process.terminate()
    running.ends_with(0)
    assert (project.folder / "closed").read_text() == "xxx"


@pytest.mark.robots
def test_a_restarted_policy_without_its_weights_answers_503_until_it_has_them(project):
    def push():
        report = request(f"{url}/weights").json
        assert "context_length" not in report
        blueprint = Blueprint(**report["blueprint"])
        ActionPolicy(blueprint, "cpu", 0, None).save(project.folder / "new")
        assert not request(f"{url}/weights", {"version": 1, "path": "new"}).json["missing"]

    running = project.start_mesh(corridor(project))
    url = running.url("model")
    push()
    shutil.rmtree(project.folder / "new")
    os.kill(running.instance("model")["pid"], signal.SIGKILL)
    wait_for(lambda: running.instance("model")["status"] != "ready")
    assert request(f"{url}/act", pack({"state": numpy.ones((1, 1), "f")})).json["error"]["type"] == "weights_missing"
    push()
    assert run(running, "go").status == 200


@pytest.mark.robots
def test_a_killed_simulator_is_a_failure_or_a_retry(project):
    corridor(project, model={"entrypoint": "networks.py:Obedient"})
    project.write("in.jsonl", [{"prompt": "go right", "seed": 2, "reset_options": {"fault": "die"}}])
    project.collect("+max_attempts=1", status=1)
    assert (project.counts(), project.failures()[0]["error"]["server"]) == ((1, 0, 1), "env")
    (project.folder / "died").unlink()
    project.collect()
    assert (project.folder / "died").exists()
    project.assert_each_scored_once(1, reward=5)
