"""What a collection writes, for good input and bad."""

import json
import os
import pty
import subprocess

import pytest

from tests.support.project import CALL_WEATHER, mesh

OWN = {"mine": {"entrypoint": "env.py"}}
UNICODE = "é 日本語 🎲 \u2028 \u2029 \x85 \x00 \x1b[2J \r\n \ud83d עברית"


def test_the_four_files(project):
    project.write("mesh.yaml", mesh())
    project.prompts(5, big=2**80)
    result = project.collect("+limit=3", "+num_repeats=2")
    project.assert_each_scored_once(3, repeats=2)

    record = project.records()[0]
    response = record.pop("response")
    assert [item["type"] for item in response["output"]] == ["function_call", "function_call_output", "message"]
    assert json.loads(response["output"][1]["output"])["city"] == "Oslo"
    assert record.pop("_ng_timings").keys() == {"seconds", "waited"}
    assert record == {
        "prompt": "task 0",
        "n": 0,
        "big": 2**80,
        "responses_create_params": {"input": [{"role": "user", "content": "task 0"}]},
        "termination": "completed",
        "reward": 1,
        "agent_ref": {"type": "responses_api_agents", "name": "agent"},
        "_ng_task_index": 0,
        "_ng_rollout_index": 0,
    }
    metrics = project.metrics()
    assert (metrics["mean_reward"], metrics["pass_at_k"]) == (1, {"1": 1, "2": 1})
    assert (metrics["agents"]["agent"]["scored"], metrics["models"]["model"]["calls"]) == (6, 12)
    run = json.loads((project.folder / "out_run.json").read_text())
    assert (run["format_version"], run["config"]["agent"]) == (2, mesh()["agent"])
    assert "Mean reward   1.000" in result.stdout


def test_three_of_twenty_tasks_crash_their_verifier(project):
    project.write(
        "env.py",
        """
        from ng_core import Environment

        class Fragile(Environment):
            def verify(self, response):
                if self.task.n == 11:
                    return 1 / 0
                return {3: float("nan"), 7: None}.get(self.task.n, 1)
        """,
    )
    project.write("mesh.yaml", mesh({"mock_model": {}}, OWN))
    project.prompts(20)
    result = project.collect(status=1)
    assert project.counts() == (20, 17, 3)
    assert project.metrics()["mean_reward"] == 1
    failures = project.failures()
    assert [(failure["line"], failure["error"]["server"]) for failure in failures] == [
        (4, "env"),
        (8, "env"),
        (12, "env"),
    ]
    assert all("reward" not in failure and failure["response"]["output"] for failure in failures)
    assert "finite number" in failures[0]["error"]["message"]
    assert "ZeroDivisionError" in failures[2]["error"]["message"]
    assert "environment_error" in result.stdout


def test_an_environment_as_people_write_them(project):
    project.write(
        "env.py",
        """
        import dataclasses, sqlite3
        from ng_core import Environment, Verdict, tool

        @dataclasses.dataclass
        class Board:
            moves: int = 0

        class Base(Environment):
            board = Board()

            def setup(self):
                self.database = sqlite3.connect(":memory:")

            @tool
            def get_weather(self, city: str): raise NotImplementedError

        class Game(Base):
            def get_weather(self, city: str):
                self.board.moves += self.database.execute("select 1").fetchone()[0]

            def verify(self, anything):
                right = self.board.moves == 1 and self.task.schema == "a column"
                return Verdict(reward=right, failure_kind="a field like any other")
        """,
    )
    project.write("mesh.yaml", mesh(resources=OWN))
    project.prompts(40, schema="a column", mask_sample=True)
    project.collect()
    project.assert_each_scored_once(40)


def test_a_verifier_that_never_works_stops_the_run(project):
    project.write("env.py", "import ng_core\nclass Mine(ng_core.Environment):\n def verify(self, r): return typo")
    project.write("mesh.yaml", mesh({"mock_model": {}}, OWN))
    project.prompts(100)
    result = project.collect("+num_samples_in_parallel=1", "+max_consecutive_failures=5", status=1)
    assert "NameError" in result.stderr.partition("stopped early")[2]
    assert project.counts() == (100, 0, 5)


def test_bad_rows_fail_alone_and_can_be_mended(project):
    project.write("mesh.yaml", mesh())
    good, misspelt = '{"prompt": "a"}', '{"responses_create_params": {"input": "a", "temprature": 1}}'
    project.write("in.jsonl", "\n".join([good, '{"prompt": ', good, misspelt]))
    project.collect(status=1)
    assert project.counts() == (4, 2, 2)
    malformed, parameter = project.failures()
    assert (malformed["line"], parameter["line"]) == (2, 4)
    assert "'temprature'; did you mean 'temperature'?" in parameter["error"]["message"]
    project.write("in.jsonl", "\n".join([good] * 4))
    project.collect()
    project.assert_each_scored_once(4)


def test_any_unicode_is_kept_through_a_resume(project):
    project.write(
        "env.py",
        """
        from ng_core import Environment, Verdict, tool

        class Mirror(Environment):
            @tool
            def get_weather(self, city: str) -> str:
                return self.task.prompt

            def verify(self, response):
                return Verdict(reward=response.final_text == self.task.prompt, said=response.final_text)
        """,
    )
    project.write("mesh.yaml", mesh({"mock_model": {"replies": [CALL_WEATHER, {"echo": True}]}}, OWN))
    project.write("in.jsonl", [{"prompt": UNICODE}] * 4)
    project.collect("+limit=2")
    project.collect()
    project.assert_each_scored_once(4)
    for record in project.records():
        assert record["prompt"] == record["said"] == record["response"]["output"][1]["output"] == UNICODE


def test_a_file_saved_on_windows_gives_the_same_result(project):
    def outcome():
        project.collect("+overwrite=true", via=running)
        return [record | {"response": None, "_ng_timings": None} for record in project.records()]

    running = project.start_mesh(mesh())
    path = project.prompts(3)
    clean = outcome()
    path.write_bytes(b"\xef\xbb\xbf" + b"\r\n\r\n".join(path.read_bytes().splitlines()))
    assert outcome() == clean


def test_columns_that_collide_with_output_fields_are_kept(project):
    project.write("mesh.yaml", mesh({"mock_model": {"replies": ["It is 4."]}}, {"library_judge_math": {}}))
    columns = {"reward": "high", "response": "four", "extracted_answer": "old", "agent_ref": {"name": "other"}}
    project.write("in.jsonl", [{"question": "2+2?", "answer": "2+2=4\n#### 4", **columns}])
    project.collect()
    [record] = project.records()
    assert (record["reward"], record["extracted_answer"], record["agent_ref"]["name"]) == (1, "4", "agent")
    assert {name: record[f"input_{name}"] for name in columns} == columns


def test_maths_outcomes_through_the_mesh(project):
    project.write("mesh.yaml", mesh({"mock_model": {}}, {"library_judge_math": {"grading_timeout": 1}}))
    cases = [(r"\boxed{8^{8^{8^{8}}}}", "3"), (r"\boxed{\frac{2}{4}}", r"\frac{1}{2}"), ("4", r"\frac{")]
    project.write("in.jsonl", [{"prompt": said, "answer": gold} for said, gold in cases])
    project.collect(status=1)
    assert [record["reward"] for record in project.records()] == [0, 1]
    assert [failure["error"]["type"] for failure in project.failures()] == ["unreadable_gold"]


def test_sampling_settings_override_the_rows(project, upstream):
    project.write("mesh.yaml", mesh(upstream.model()))
    params = {"input": "a", "temperature": 1, "top_p": 0.5, "metadata": None}
    project.write("in.jsonl", [{"responses_create_params": params}])
    project.collect("+responses_create_params.temperature=0")
    sent = upstream.seen[0].body
    assert (sent["temperature"], sent["top_p"], "metadata" in sent) == (0, 0.5, False)


def test_the_progress_bar_on_a_terminal(project):
    project.write("mesh.yaml", mesh({"mock_model": {"replies": [CALL_WEATHER, "Cold."], "delay": 0.2}}))
    project.prompts(4)
    ours, theirs = pty.openpty()
    command = [project.bin / "ng_collect_rollouts", "+config_paths=[mesh.yaml]", "+input_jsonl_fpath=in.jsonl"]
    env = project.env | {"TERM": "xterm", "COLUMNS": "120"}
    subprocess.run([*command, "+num_samples_in_parallel=1"], stderr=theirs, env=env, check=True)
    screen = os.read(ours, 65536).decode()
    os.close(ours), os.close(theirs)
    assert "/s reward 1.000 failed 0 tokens" in screen


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("+agent_name=agnt", "did you mean 'agent'?"),
        ("+input_jsonl_fpath=gone.jsonl", "gone.jsonl"),
        ("+output_jsonl_fpath=in.jsonl", "would overwrite the input"),
        ("+output_jsonl_fpath=in.jsonl/out.jsonl", "can't write"),
        ("+output_jsonl_fpath=~results/out.jsonl", "write ~/ for your own"),
        (r'+output_jsonl_fpath="a\u0000"', "NUL"),
        ("+env.python=~results/python", "there is no interpreter"),
        ("~agent.resources_server", "can't score rollouts"),
        ("~input_jsonl_fpath", "pass +input_jsonl_fpath"),
    ],
)
def test_usage_errors(project, argument, message):
    project.write("mesh.yaml", mesh())
    project.prompts(1)
    result = project.collect(argument, status=2)
    assert message in result.stderr
    assert "Starting" not in result.stderr
