import json
import signal
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from resources_servers.reasoning_gym.audited import TASKS
from tests.support.project import request, wait_for

pytestmark = pytest.mark.catalogues
SHIPPED = [
    "models_servers/mock_model/configs/mock_model.yaml",
    "resources_servers/reasoning_gym/configs/reasoning_gym.yaml",
]
WITHOUT_REFERENCE = {"boxnet", "graph_color", "rubiks_cube", "rush_hour"}


@pytest.fixture(scope="module")
def running(module_project):
    fields = {"num_processes": 1, "grading_timeout": 5}
    return module_project.start_mesh({"config_paths": SHIPPED, "reasoning_gym": fields})


def verify(running, row, reply):
    message = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": reply}]}
    body = {"responses_create_params": {"input": row["question"]}, "response": {"output": [message]}, **row}
    return request(f"{running.url('reasoning_gym')}/verify", body, timeout=200).json


def row_of(pool, task, seed=1, index=0):
    entry = pool.score(task, {}, seed, index)
    return {"task": task, "seed": seed, "index": index, "question": entry.question}, entry.reference


def test_every_task_of_the_library_is_run_or_refused(project):
    listed = project.run("python", "-c", "import reasoning_gym; print(*reasoning_gym.factory.DATASETS)").stdout
    assert set(listed.split()) == {*TASKS, "composite", "propositional_logic"}


@pytest.mark.parametrize("task", TASKS)
def test_the_reference_gets_full_marks_and_code_is_not_run(running, pool, task, tmp_path):
    row, reference = row_of(pool, task)
    assert (reference is None) == (task in WITHOUT_REFERENCE)
    if reference is not None:
        assert verify(running, row, f"<answer>{reference}</answer>")["reward"] == 1
    code = f"[open({str(tmp_path / 'ran')!r}, 'w')]"
    assert verify(running, row, f"<answer>{code}</answer>")["reward"] < 1
    assert not (tmp_path / "ran").exists()


@pytest.mark.slow
@pytest.mark.parametrize("task", TASKS)
def test_more_entries_and_more_replies(running, pool, task):
    for index in range(2):
        row, reference = row_of(pool, task, seed=1000, index=index)
        if reference:
            for dressed in (f"\n{reference}\n", f"```\n{reference}\n```", f"**{reference}**"):
                reply = f"<think><answer>no</answer></think>It is <answer>{dressed}</answer>."
                assert verify(running, row, reply)["reward"] == 1, reply
        for nonsense in ("", "purple elephant", "nan", "[]", "{}", "-98765.4", "[[[" * 2000, "\0\ud7ff"):
            if nonsense != reference:
                assert verify(running, row, f"<answer>{nonsense}</answer>")["reward"] < 1, (index, nonsense[:20])


def test_a_task_without_a_reference_is_scored_by_playing_the_answer(running, pool):
    row, _ = row_of(pool, "graph_color")
    assert "Edges: [(0, 3), (2, 5), (2, 7)]" in row["question"]
    colors = {vertex: 2 if vertex in (0, 2) else 1 for vertex in range(10)}
    assert verify(running, row, f"<answer>{json.dumps(colors)}</answer>")["reward"] == 1
    assert verify(running, row, f"<answer>{json.dumps(colors | {0: 1})}</answer>")["reward"] == 0.01


def test_a_row_with_another_question_fails(running, pool):
    row, reference = row_of(pool, "gcd")
    assert verify(running, row | {"index": 1}, f"<answer>{reference}</answer>")["error"]["type"] == "task_changed"


def test_a_scorer_that_is_killed_is_a_failure_and_the_next_works(running, pool):
    row, reference = row_of(pool, "simple_integration")
    assert verify(running, row, "Nothing.")["reward"] == 0
    (worker,) = [child for child in running.descendants() if "reasoning_gym.worker" in " ".join(child.cmdline())]
    with ThreadPoolExecutor() as threads:
        pending = threads.submit(verify, running, row, "<answer>9**9**9**9</answer>")
        wait_for(worker.children)[0].send_signal(signal.SIGKILL)
        assert pending.result()["error"]["type"] == "grader_lost"
    worker.kill()
    wait_for(lambda: worker.status() == psutil.STATUS_ZOMBIE)
    assert verify(running, row, f"<answer>{reference}</answer>")["reward"] == 1


def test_a_mix_is_collected_with_no_dataset(project):
    mix = [{"task": "ransom_note"}, {"task": "game_of_life_halting"}, {"task": "color_cube_rotation"}]
    fields = {"mix": mix, "validation_size": 12, "partial_credit": False, "num_processes": 1}
    model = {"replies": ["<answer>True</answer>"]}
    project.write("mesh.yaml", {"config_paths": SHIPPED, "reasoning_gym": fields, "policy_model": model})
    project.run("ng_collect_rollouts", "+config_paths=[mesh.yaml]", "+output_jsonl_fpath=out.jsonl")
    records = project.records()
    assert [record["task"] for record in records] == [source["task"] for source in mix] * 4
    assert [record["reward"] for record in records] == [record["reference_answer"] == "True" for record in records]
    assert {record["reward"] for record in records} == {0, 1}


def test_a_bad_option_stops_the_start(project):
    project.write("mesh.yaml", {"config_paths": SHIPPED, "reasoning_gym": {"options": {"terms": 3}}})
    command = project.start("ng_collect_rollouts", "+config_paths=[mesh.yaml]")
    assert command.process.wait(240) != 0
    assert "chain_sum has no option terms" in command.output
