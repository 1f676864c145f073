import json
import os
import subprocess
import sys

import datasets
import pytest

from benchmarks.training import TRL_HOME, install_trl
from tests.support.project import CALL_WEATHER, REPOSITORY, mesh
from tests.support.training import lines


def rollout(task, reward, text, output=(), **fields):
    said = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": text}]}
    row = {"responses_create_params": {"input": "Hi"}, "response": {"output": [*output, said]}, "reward": reward}
    return row | {"termination": "completed", "_ng_task_index": task} | fields


def export(project, *arguments, status=0):
    return project.run("ng_export", "out.jsonl", *arguments, status=status)


def test_a_collected_tool_call(project):
    project.write("mesh.yaml", mesh())
    project.prompts(1)
    project.collect("+responses_create_params.instructions=Be brief.")
    export(project)
    [example] = lines(project.folder / "out_sft.jsonl")
    system, user, call, result, answer = example["messages"]
    assert [system, user] == [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "task 0"}]
    assert (call["content"], [c["function"] for c in call["tool_calls"]]) == ("", CALL_WEATHER["tool_calls"])
    assert (result["role"], result["tool_call_id"]) == ("tool", call["tool_calls"][0]["id"])
    assert answer == {"role": "assistant", "content": "Cold."}
    assert [tool["function"]["name"] for tool in json.loads(example["tools"])] == ["get_weather"]
    assert "out_sft.jsonl exists" in export(project, status=2).stderr


def test_a_named_part_chooses_the_examples(project):
    rows = [rollout(n, 1 + n, f"reply {n}", rewards={"correct": n, "short": 1}) for n in range(2)]
    project.write("out.jsonl", rows)
    assert "Written with correct at 0" in export(project).stdout
    export(project, "+export.part=correct", "+overwrite=true")
    assert [row["messages"][-1]["content"] for row in lines(project.folder / "out_sft.jsonl")] == ["reply 1"]


def test_numbers_in_arguments_survive_load_dataset(project):
    def called(arguments):
        call = {"type": "function_call", "call_id": "1", "name": "f", "arguments": json.dumps(arguments)}
        return rollout(0, 1, "Done.", [call, {"type": "function_call_output", "call_id": "1", "output": "ok"}])

    extreme = [{"n": 10**22 + 1}, {"within": [1e-12]}, {"x": 0.123456789012}]
    project.write("out.jsonl", [called(arguments) for arguments in [{"n": 2.5}, *extreme]])
    export(project)
    loaded = datasets.Dataset.from_json(str(project.folder / "out_sft.jsonl"), cache_dir=str(project.folder / "cache"))
    plain, *texts = (row["messages"][1]["tool_calls"][0]["function"]["arguments"] for row in loaded)
    assert (plain, list(map(json.loads, texts))) == ({"n": 2.5}, extreme)


def test_what_is_left_out_is_counted(project):
    unanswered = [
        {"type": "function_call", "call_id": "1", "name": "f", "arguments": "{"},
        {"role": "user", "content": ""},
    ]
    rows = [rollout(0, 0.5, "<script>\x1b[2J\ud800"), rollout(0, 0.4, "low"), rollout(0, 1, "", unanswered)]
    rows += [rollout(0, 1, "", [{"type": "<script>\x1b[2J"}]), rollout(0, 1, "cut", termination="max_output_tokens")]
    path = project.write("out.jsonl", rows)
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n\n") + b'{"responses_cr')
    shown = export(project, "+export.min_reward=0.5", "+export.terminations=[completed,max_output_tokens]").output
    assert [row["messages"][1]["content"] for row in lines(project.folder / "out_sft.jsonl")] == [
        "<script>\x1b[2J?",
        "cut",
    ]
    for text in (
        "Reward below 0.5",
        "results were not saved",
        r"'<script>\x1b[2J'",
        "line 11 is cut short",
    ):
        assert text in shown
    assert "\x1b" not in shown
    assert (
        "nothing to export" in export(project, "+export.terminations=[completed]", "+overwrite=true", status=1).stderr
    )
    assert len(lines(project.folder / "out_sft.jsonl")) == 2


def test_a_cut_reply_is_left_out_unless_it_is_asked_for(project):
    foreign = rollout(0, 1, "cut elsewhere", termination="unknown")
    foreign["response"] |= {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
    project.write("out.jsonl", [rollout(0, 1, "cut", termination="context_length"), foreign, rollout(0, 1, "whole")])
    assert "ended by context_length, which is not among export.terminations" in export(project).stdout
    assert [row["messages"][1]["content"] for row in lines(project.folder / "out_sft.jsonl")] == ["whole"]


def test_pairs_are_each_tasks_best_and_worst(project):
    rewards = [(0, 0.5), (1, 0), (2, 1), (0, 0.9), (2, 1), (0, -1), (1, 0.1), (3, 0)]
    project.write("out.jsonl", [rollout(task, reward, f"{task}: {reward}") for task, reward in rewards])
    for least, expected in [("null", [("0: 0.9", "0: -1"), ("1: 0.1", "1: 0")]), (0.5, [("0: 0.9", "0: -1")])]:
        export(project, "+export.format=preference", f"+export.min_reward={least}", "+overwrite=true")
        pairs = lines(project.folder / "out_preference.jsonl")
        assert [(pair["chosen"][0]["content"], pair["rejected"][0]["content"]) for pair in pairs] == expected
        assert pairs[0]["prompt"] == [{"role": "user", "content": "Hi"}]


def test_a_failure_that_nemo_gym_saved_with_a_reward_of_0_is_never_rejected(project):
    rows = [rollout(0, 1, "best"), rollout(0, 0.5, "worst"), rollout(0, 0, "unjudged", failure_kind="judge_failed")]
    project.write("out.jsonl", [{name: row[name] for name in row if name != "termination"} for row in rows])
    assert "marked as failed" in export(project, "+export.format=preference").stdout
    assert [pair["rejected"][0]["content"] for pair in lines(project.folder / "out_preference.jsonl")] == ["worst"]


@pytest.mark.parametrize(("line", "message"), [('{"prompt": "Hi"}', "is no saved rollout"), ("a,b", "is not JSON")])
def test_a_bad_line_leaves_no_file(project, line, message):
    project.write("out.jsonl", json.dumps(rollout(0, 1, "Hello")) + f"\n{line}\n")
    assert f"out.jsonl: line 2 {message}" in export(project, status=2).stderr
    assert not list(project.folder.glob("*sft*"))


@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_trl_takes_a_step_on_each_format(project, guesser):
    """Rows have different tools or none, a malformed call, and text that looks like JSON."""
    install_trl()
    broken = {"tool_calls": [{"name": "get_weather", "arguments": '{"city": '}]}
    add = {"tool_calls": [{"name": "increment_counter", "arguments": {"count": 2}}]}
    rows = []
    for environment, first, last in [
        ("example_simple_weather", CALL_WEATHER, broken),
        ("example_counter", add, "1.50"),
    ]:
        for reward, replies in enumerate([[last, "blue"], [first, "red"]]):
            project.write("mesh.yaml", mesh({"mock_model": {"replies": replies}}, {environment: {}}))
            project.prompts(2, expected_count=2)
            project.collect("+overwrite=true")
            rows += [record | {"reward": reward} for record in project.records()]
    project.write("out.jsonl", [rollout(0, 0, "green"), rollout(0, 1, "red"), *rows])
    export(project, "+export.min_reward=0")
    export(project, "+export.format=preference")
    script = [sys.executable, REPOSITORY / "tests/support/trl_steps.py", guesser]
    subprocess.run(script, env=project.env | {"PYTHONPATH": os.fspath(TRL_HOME)}, check=True)
    for trainer, count in (("sft", 10), ("preference", 5)):
        report = json.loads((project.folder / f"{trainer}.json").read_text())
        assert report["loaded"] == lines(project.folder / f"out_{trainer}.jsonl")
        assert (report["rows"], report["steps"], report["weights_changed"]) == (count, 1, True)
        assert report["loss"] > 0
