from agent_servers.result import Result
from rollmesh.review.saved_task import task_in
from tests.support.saved_runs import episode

REQUEST = {"responses_create_params": {"input": "Hi"}}
PLACE = {"agent_ref": {"name": "agent"}, "source": "agent", "_ng_task_index": 0, "_ng_rollout_index": 0}


def saved(task, **verdict):
    fields = {"response": {"output": []}, "termination": "completed", "reward": 1.0, **verdict}
    return Result(fields, []).added_to(dict(task)) | REQUEST | PLACE


def test_the_old_verdict_is_no_part_of_the_task():
    task = {"gold": 4, "input_reward": 7}
    assert task_in(saved(task, bonus=5, gold=4, rewards={"format": 1})) == task | REQUEST


def test_a_column_that_the_verdict_displaced_comes_back():
    task = task_in(saved({"grade": "own", "input_grade": "own too"}, grade="the verifier's"))
    assert (task["grade"], task["input_grade"]) == ("own", "own too")


def test_the_trainers_name_for_a_source_is_not_taken_for_the_column():
    assert "source" not in task_in(saved({"source": "olympiads"}))


def test_sorted_keys_lose_no_column():
    record = dict(sorted(episode(0, 0, "Hi", 1, target=3).items()))
    assert task_in(record).keys() == {"prompt", "target", "episode", "responses_create_params"}
