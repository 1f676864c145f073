"""Environments in processes of their own, on the corridor."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy
import psutil
import pytest

from tests.support.project import alive, request, wait_for
from tests.support.robots import Session, corridor


@pytest.fixture(scope="module")
def running(module_project):
    def server(**fields):
        return corridor(module_project, {"max_episode_steps": 6} | fields)["env"]

    return module_project.start_mesh({"inside": server(), "apart": server(envs_per_process=2, max_envs=5)})


def processes_of(running, key):
    return alive(psutil.Process(running.instance(key)["pid"]).children())


def right(count):
    return numpy.full((count, 1, 1), 2)


@pytest.mark.parametrize("autoreset", [False, True])
def test_they_answer_as_environments_in_the_server_do(running, autoreset):
    def play(key):
        session = Session(running.url(key))
        replies = [session.reset(seed=3, num_envs=5, autoreset=autoreset, video=True)]
        count = 5
        while count and len(replies) < 9:
            actions = numpy.full((count, 2, 1), 2)
            actions[3:4] = 1
            replies.append(reply := session.step(actions))
            count = len(reply.get("state", ())) - reply["truncated"].sum()
        session.close()
        return [{name: (array.dtype, array.tolist()) for name, array in reply.items()} for reply in replies]

    replies = play("inside")
    assert replies[3]["truncated"][1] == [True, False, False, True, False]
    assert play("apart") == replies
    assert len(processes_of(running, "apart")) == 3


def test_the_parts_of_the_state_have_names(running):
    assert request(f"{running.url('apart')}/spaces").json["state_parts"] == {"place": 1}


@pytest.mark.parametrize(
    ("fault", "cause"), [("die", "its process died of signal 9"), ("raise", "RuntimeError: the arm fell off")]
)
def test_a_fault_fails_only_its_rollout(running, fault, cause):
    sound = Session(running.url("apart"), "sound")
    faulty = Session(running.url("apart"), "faulty")
    sound.reset(seed=2, num_envs=2)
    faulty.reset(seed=2, options={"fault": fault})
    error = faulty.step(right(1))["error"]
    assert (error["type"], cause in error["message"]) == ("environment_error", True), error
    assert faulty.step(right(1))["error"]["type"] == "state_lost"
    assert sound.step(right(2))["state"].ravel().tolist() == [1, -1]
    sound.close()


def test_a_process_that_died_while_idle_is_not_used(running):
    session = Session(running.url("apart"))
    session.reset(seed=2)
    session.close()
    for process in processes_of(running, "apart"):
        process.kill()
    wait_for(lambda: not processes_of(running, "apart"))
    assert session.reset(seed=2)["state"] == 0
    session.close()


def test_a_hang_holds_up_nobody_and_no_process_outlives_a_killed_server(project):
    running = project.start_mesh({"env": corridor(project, {"envs_per_process": 1})["env"]})
    hanging = Session(running.url("env"), "hanging")
    sound = Session(running.url("env"), "sound")
    hanging.reset(seed=2, options={"fault": "hang"})
    with ThreadPoolExecutor(1) as pool:
        pool.submit(hanging.step, right(1))
        wait_for((project.folder / "hangs").exists)
        sound.reset(seed=2)
        assert sound.step(right(1))["state"] == 1
        processes = processes_of(running, "env")
        assert len(processes) == 2
        os.kill(running.instance("env")["pid"], signal.SIGKILL)
        wait_for(lambda: not alive(processes))


def test_a_hang_ends_at_the_timeout(project):
    running = project.start_mesh({"env": corridor(project, {"envs_per_process": 1, "process_timeout": 2})["env"]})
    session = Session(running.url("env"))
    session.reset(seed=2, options={"fault": "hang"})
    assert "no answer within 2 s (process_timeout)" in session.step(right(1))["error"]["message"]
    wait_for(lambda: not processes_of(running, "env"))
