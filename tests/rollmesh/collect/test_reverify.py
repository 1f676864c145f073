import json
import re
import shutil

import pytest

from tests.support.project import mesh, request

pytestmark = pytest.mark.lifecycle
HOSTILE = "<script>alert(1)</script> \x1b[2J\x1b]0;title\x07 [bold]x[/bold]"
OLD = """
    from ng_core import Environment, Verdict

    class Old(Environment):
        def verify(self, response):
            if self.task.n == 2:
                raise RuntimeError("the judge is down")
            return Verdict(reward=self.task.n, bonus=5, grade="the old verifier's", metrics={"old": 1})
"""
NEW = """
    from ng_core import Environment, Verdict

    class New(Environment):
        def verify(self, response):
            return Verdict(reward=getattr(self.task, "bonus", 0.5), saw=self.task.grade)
"""
MODEL = {"mock_model": {"replies": [HOSTILE], "scripts": [{"when": "task 3", "replies": [{"error": "refused"}]}]}}


def collected(project, environment=OLD, tasks=3, *arguments, status=1):
    project.write("env.py", environment)
    project.write("mesh.yaml", mesh(MODEL, {"mine": {"entrypoint": "env.py"}}))
    project.prompts(tasks, grade="the task's")
    project.collect(*arguments, status=status)
    project.write("env.py", NEW)


def reverify(project, *arguments, status=0):
    return project.run("ng_reverify", "out.jsonl", "+config_paths=[mesh.yaml]", *arguments, status=status)


def test_saved_and_unjudged_responses_get_the_new_verdict_alone(project):
    collected(
        project, OLD, 4, "+num_repeats=2", "+responses_create_params.temperature=0.5", "+prompt_template=Q {prompt}"
    )
    saved = {path: path.read_bytes() for path in project.folder.glob("out*.json*")}
    responses = [record["response"] for record in project.records() + project.failures()[:2]]

    # This policy could not start.
    shown = reverify(project, "+model.python=/bin/false", status=1).stdout

    records = project.records("out_reverified.jsonl")
    assert [record["response"] for record in records] == responses
    assert {(record["reward"], record["saw"], record["grade"]) for record in records} == {
        (0.5, "the task's", "the task's")
    }
    assert not {"bonus", "metrics", "input_grade", "input_reward"} & {name for record in records for name in record}
    assert records[0]["responses_create_params"] == project.records()[0]["responses_create_params"]
    assert project.records("out_reverified_failures.jsonl")[0]["error"] == project.failures()[2]["error"]
    metrics = json.loads((project.folder / "out_reverified_metrics.json").read_text())
    assert (metrics["scored"], metrics["failed"], metrics["models"]) == (6, 2, {})
    assert saved == {path: path.read_bytes() for path in saved}
    assert "Higher 2 Lower 2 Same 0 Had failed 2 Mean, where both scored 0.500 -> 0.500" in " ".join(shown.split())
    assert r"<script>alert(1)</script> \x1b[2J\x1b]0;title\x07 [bold]x[/bold]" in shown
    assert "\x1b" not in shown


def test_it_resumes_with_a_judge_and_never_calls_the_policy(project):
    judge = {"responses_api_models": {"mock_model": {"replies": ["no label"]}}}
    config = mesh(MODEL, {"llm_judge": {"judge_model_server": "judge"}}, judge=judge)
    project.write("mesh.yaml", config)
    project.prompts(2, answer="yes")
    project.collect(status=1)
    reverify(project, status=1)

    config["judge"]["responses_api_models"]["mock_model"]["replies"] = ["[[PASS]]"]
    config["model"] = {"responses_api_models": {"mock_model": {"replies": [{"error": "was_called"}]}}}
    running = project.start_mesh(config)
    command = ("ng_reverify", "out.jsonl", f"+head_server.url={running.head}")
    assert "judge.replies.0.text was" in project.run(*command, status=2).stderr
    project.run(*command, "+overwrite=true", "+limit=1")
    assert "Resuming: 1 of 2" in project.run(*command).stderr
    records = project.records("out_reverified.jsonl")
    assert [(r["reward"], r["response"]) for r in records] == [(1, f["response"]) for f in project.failures()]
    assert "/v1/responses" not in request(f"{running.url('model')}/metrics").text
    assert "/v1/responses" in request(f"{running.url('judge')}/metrics").text
    refusal = project.collect("+output_jsonl_fpath=out_reverified.jsonl", via=running, status=2).stderr
    assert "saved rollouts (SHA-256)" in refusal


def test_a_mended_answer_counts_and_a_changed_prompt_does_not(project):
    collected(project)
    rows = [{"prompt": "task 0", "grade": "mended"}, {"prompt": "other", "grade": ""}, {"prompt": "other", "grade": ""}]
    project.write("moved.jsonl", rows)
    (project.folder / "in.jsonl").unlink()
    shutil.rmtree(project.folder / "out_code")
    assert "which is gone; name that dataset with +input_jsonl_fpath" in reverify(project, status=2).stderr
    assert "3 rows of" in reverify(project, "+input_jsonl_fpath=moved.jsonl", status=1).stderr
    assert [record["saw"] for record in project.records("out_reverified.jsonl")] == ["mended"]
    assert [f["error"]["type"] for f in project.records("out_reverified_failures.jsonl")] == ["task_changed"] * 2


def test_the_runs_settings_win_over_those_in_the_config(project):
    settings = {"agent_name": "other", "input_jsonl_fpath": "gone.jsonl", "limit": 1, "output_jsonl_fpath": "x.jsonl"}
    other = {"responses_api_agents": {"simple_agent": {"model_server": "model", "resources_server": "weather"}}}
    config = mesh(MODEL, {"mine": {"entrypoint": "env.py"}}, other=other, weather=mesh()["env"], **settings)
    project.write("mesh.yaml", config | {"prompt_template": "Q {prompt}"})
    project.write("env.py", NEW)
    project.prompts(2, grade="")
    project.collect("+agent_name=agent", "+limit=2", "~prompt_template")
    reverify(project)
    records = project.records("out_reverified.jsonl")
    assert [(record["agent_ref"]["name"], record["reward"]) for record in records] == [("agent", 0.5)] * 2


def test_the_one_agent_that_is_left_does_not_score_the_others_rollouts(project):
    project.write("mesh.yaml", mesh(other=mesh()["agent"]))
    project.write("in.jsonl", [{"prompt": "Hi", "data_source": key} for key in ("agent", "other")])
    project.collect()
    reverify(project, "~other", status=1)
    assert [record["data_source"] for record in project.records("out_reverified.jsonl")] == ["agent"]
    [failure] = project.records("out_reverified_failures.jsonl")
    assert "'other' names no agent" in failure["error"]["message"]


def test_its_own_output_can_be_scored_again(project):
    project.write("mesh.yaml", mesh())
    (project.folder / "in.jsonl").write_bytes('{"prompt": "café"}'.encode("cp1252"))
    project.collect("+dataset_encoding=cp1252")
    reverify(project)
    project.run("ng_reverify", "out_reverified.jsonl", "+config_paths=[mesh.yaml]")
    assert [record["prompt"] for record in project.records("out_reverified_reverified.jsonl")] == ["café"]


def test_a_solver_judges_pick_is_no_answer_to_score_or_export(project):
    project.write("mesh.yaml", mesh({"mock_model": {"replies": ["<answer>1</answer>"]}}))
    project.prompts(1)
    project.collect("+agent={responses_api_agents:{solver_judge:{model_server:model,resources_server:env}}}")
    assert "is from a solver_judge" in reverify(project, status=2).stderr
    assert "a solver_judge's reply" in project.run("ng_export", "out.jsonl", "+export.min_reward=0", status=1).stderr


@pytest.fixture(scope="module")
def run(module_project):
    collected(module_project, OLD, 2, status=0)
    return module_project


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("+env={resources_servers:{example_counter:{}}}", "the reward of 'env' may need session state"),
        ("+agent={responses_api_agents:{solver_judge:{model_server:model,resources_server:env}}}", "verifier alone"),
        ("+output_jsonl_fpath=out_failures.jsonl", "would overwrite the run"),
        ("+output_jsonl_fpath=mesh.yaml", "no record says that a run wrote it"),
        ("+input_jsonl_fpath=out.jsonl", "not the saved rollouts"),
    ],
)
def test_refusals_write_nothing(run, argument, message):
    before = {path: path.read_bytes() for path in run.folder.glob("out*.json*")}
    assert message in reverify(run, argument, "+overwrite=true", status=2).stderr
    assert before == {path: path.read_bytes() for path in run.folder.glob("out*.json*")}


def test_a_file_that_is_not_its_runs(run):
    run.write("twice.jsonl", run.records() * 2)
    command = ("ng_reverify", "twice.jsonl", "+config_paths=[mesh.yaml]")
    assert "twice_run.json is missing" in run.run(*command, status=2).stderr
    run.write("twice_run.json", "{}")
    assert "twice_run.json is damaged" in run.run(*command, status=2).stderr
    run.write("twice_run.json", (run.folder / "out_run.json").read_text())
    assert "line 3 is no rollout of this run, or repeats one" in run.run(*command, status=2).stderr


def test_the_record_names_the_model_that_sampled(project):
    collected(project, OLD, 2, "+model.model_name=the-real-one", status=0)
    reverify(project)
    record = json.loads((project.folder / "out_reverified_run.json").read_text())
    assert record["config"]["model"]["responses_api_models"]["mock_model"]["model_name"] == "the-real-one"


def test_the_config_may_lack_the_policy_and_pass_reward_says_what_passes(project):
    collected(project, tasks=2, status=0)
    config = mesh(resources={"mine": {"entrypoint": "env.py"}})
    del config["model"]
    project.write("mesh.yaml", config | {"pass_reward": 0.5})
    assert re.search(r"pass@1 +1.000", reverify(project).stdout)
    project.run("ng_export", "out_reverified.jsonl", "+pass_reward=0.5")
    assert project.lines_so_far("out_reverified_sft.jsonl") == 2
