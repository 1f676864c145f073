"""Runs that are killed, stopped, starved or changed."""

import json
import os
import re
import shutil
import signal
from pathlib import Path

import psutil
import pytest

from tests.support.project import request, wait_for
from tests.support.training import ENVIRONMENTS, held_out, lines, start_training, step_rows, write_task

pytestmark = pytest.mark.training
# Kills the trainer once during an update, and once while it writes the checkpoint of step 4.
DEADLY_LOSS = """
    import os, signal, torch

    def die_once(name, after_step):
        if not os.path.exists(name) and os.path.exists(f"run/episodes/step_{after_step}.jsonl"):
            open(name, "w").close()
            os.kill(os.getpid(), signal.SIGKILL)

    def loss(logprobs, start, sampler, advantages):
        die_once("died in a step", 3)
        return -advantages * logprobs

    save = torch.save
    torch.save = lambda *arguments: (die_once("died in a checkpoint", 4), save(*arguments))
"""


def tasks_of(project, step):
    return sorted(row["_ng_task_index"] for row in lines(project.folder / f"run/episodes/step_{step}.jsonl"))


def versions_of(project, step):
    episodes = [row["episode"] for row in lines(project.folder / f"run/episodes/step_{step}.jsonl")]
    return {max(episode["trajectories"][0]["payload"]["sequences"][0]["versions"]) for episode in episodes}


def test_a_killed_trainer_goes_on_from_its_last_checkpoint_as_if_nothing_had_happened(project, guesser):
    from safetensors.torch import load_file

    project.write("deadly.py", DEADLY_LOSS)
    write_task(project, guesser, max_steps=5, save_every=2, loss="deadly.py:loss", save_episodes="all")
    output = start_training(project, "+overwrite=true").ends_with(0).output
    assert output.count("resuming from run/checkpoints/step_2") == 2
    assert [row["step"] for row in step_rows(project)] == [1, 2, 3, 4, 5]
    assert all(versions_of(project, step) == {step - 1} for step in range(1, 6))
    assert all(row["logprob_abs_diff"] < 1e-4 for row in step_rows(project))
    assert sorted(task for step in range(1, 6) for task in tasks_of(project, step)) == sorted([*range(30)] * 8)

    start_training(project, "+output_dir=undisturbed").ends_with(0)
    killed, whole = (load_file(project.folder / run / "final/model.safetensors") for run in ("run", "undisturbed"))
    assert all((killed[name] - whole[name]).abs().max() < 1e-4 for name in whole)


@pytest.mark.slow
def test_an_agent_that_is_gone_for_good_stops_the_run_which_can_be_resumed(project, guesser):
    config = write_task(project, guesser, max_steps=5, save_every=100, save_episodes="all")
    elsewhere = project.start_mesh({key: block for key, block in config.items() if key != "trainer"})
    for key, kind in (("model", "responses_api_models"), ("agent", "responses_api_agents")):
        next(iter(config[key][kind].values()))["url"] = elsewhere.url(key)
    config["trainer"]["trainer_server"]["policy_trainer"] |= {"train_fpath": "train.jsonl", "advantage": "cut.py:f"}
    project.write("training.yaml", config)
    project.write(
        "cut.py",
        """
        import os, time

        def f(returns, tokens):
            while os.path.exists("run/episodes/step_1.jsonl") and not os.path.exists("gone"):
                open("in step 2", "w").close()
                time.sleep(0.05)
            return returns
        """,
    )
    agent = config["agent"]["responses_api_agents"]["simple_agent"]
    alone = project.write(
        "agent.yaml", config | {"agent": {"responses_api_agents": {"simple_agent": agent | {"url": []}}}}
    )

    def train_with_a_new_agent():
        server = project.start(
            "ng_serve", f"+config_paths=[{alone}]", "+server=agent", f"+env.url={elsewhere.url('env')}"
        )
        url = re.search(r"http://\S+", server.ready().stdout)[0]
        return server, project.start(
            "ng_train", "+config_paths=[training.yaml]", f"+agent.url={url}", "+unreachable_timeout=1"
        )

    server, training = train_with_a_new_agent()
    wait_for((project.folder / "in step 2").exists, 120)
    server.process.terminate()
    server.process.wait()
    (project.folder / "gone").touch()
    output = training.ends_with(1).stderr
    assert re.search(
        r"error: agent: can't be reached.*\nThe last checkpoint is run/checkpoints/step_2.\nThe same", output
    )
    train_with_a_new_agent()[1].ends_with(0)
    assert sorted(task for step in range(1, 6) for task in tasks_of(project, step)) == sorted([*range(30)] * 8)


def test_orders_a_killed_sampler_and_ctrl_c(project, guesser):
    write_task(project, guesser, max_steps=10**6, save_every=10**6)
    training = start_training(project)
    url = wait_for(lambda: re.search(r"trainer is at (\S+),", training.stdout), 120)[1]
    wait_for(lambda: step_rows(project))
    request(f"{url}/pause", {})
    wait_for(lambda: request(f"{url}/status").json["state"] == "paused")
    status = request(f"{url}/checkpoint", {}).json
    assert status["checkpoint"] == f"run/checkpoints/step_{status['step']}"
    assert "another trainer is writing in run" in start_training(project).ends_with(2).stderr
    assert request(f"{url}/status").json["step"] == status["step"]

    request(f"{url}/resume", {})
    next(child for child in psutil.Process(training.process.pid).children() if child.cmdline()[-1] == "model").kill()
    wait_for(lambda: len(step_rows(project)) > status["step"] + 2, 120)
    training.process.send_signal(signal.SIGINT)
    assert "The same command resumes" in training.ends_with(1).stderr
    rows = step_rows(project)
    assert (project.folder / f"run/checkpoints/step_{rows[-1]['step']}").is_dir()
    assert all(row["logprob_abs_diff"] < 1e-4 and not row["failed"] for row in rows)


def test_failures_stop_a_run_and_a_check_leaves_it_alone(project, guesser):
    write_task(project, guesser, max_steps=3, validation_limit=4)
    (project.folder / "broken").touch()
    output = start_training(project).ends_with(1).stderr
    assert re.search(r"4 of the last 4 rollouts failed, above max_failure_rate.*the verifier has a bug", output)
    failures = lines(project.folder / "run/failures.jsonl")
    assert [failure["error"]["server"] for failure in failures] == ["env"] * 4
    assert held_out(project) == {}

    (project.folder / "broken").unlink()
    assert "The check has passed" in start_training(project, "+check=true").ends_with(0).stdout
    [row] = lines(project.folder / "run/check/metrics.jsonl")
    assert (row["scored"], row["grad_norm"] > 0, row["logprob_abs_diff"] < 1e-4) == (1, True, True)
    assert lines(project.folder / "run/failures.jsonl") == failures


@pytest.mark.parametrize("sample", ["format_1", "format_2"])
def test_a_stored_run_is_refused_if_changed_and_else_extended(project, sample):
    # Both were made from the same model, data and config.
    shutil.copytree(Path(__file__).with_name("format_1"), project.folder, dirs_exist_ok=True)
    shutil.rmtree(project.folder / "run")
    shutil.copytree(Path(__file__).with_name(sample) / "run", project.folder / "run")
    before = step_rows(project)
    refusal = start_training(project, "+trainer.group_size=3", "+model.max_new_tokens=2").ends_with(2).stderr
    assert "sources.agent.group_size was 8 and is now 3" in refusal
    assert "model.max_new_tokens was 3 and is now 2" in refusal
    assert "already at step 2" in start_training(project, "+max_steps=1").ends_with(2).stderr
    project.write("mine.py", "def centred(returns, tokens): return returns")
    misspelt = start_training(project, "+overwrite=true", "+trainer.advantage=mine.py:centered")
    assert "did you mean 'centred'" in misspelt.ends_with(2).stderr
    start_training(project, "+max_steps=3").ends_with(0)
    *earlier, last = step_rows(project)
    assert (earlier, last["step"], last["logprob_abs_diff"] < 1e-4) == (before, 3, True)
    written = os.stat(project.folder / "run/final/model.safetensors").st_mtime_ns
    assert "nothing to do" in start_training(project, "+max_steps=3").ends_with(0).stderr
    assert os.stat(project.folder / "run/final/model.safetensors").st_mtime_ns == written


def test_unreadable_rows_and_huge_rewards_are_counted_and_a_damaged_checkpoint_is_not_trusted(project, guesser):
    write_task(project, guesser, max_steps=2, save_every=1, advantage="grpo_no_std", save_episodes="all")
    huge = "return 1e200 if self.task.colour == 'huge' else response"
    project.write("env.py", ENVIRONMENTS.replace("return response", huge))
    rows = lines(project.folder / "train.jsonl")[:12]
    project.write("train.jsonl", [*rows[:3], rows[3] | {"colour": "huge"}, *rows[4:]])
    project.write("validation.jsonl", "".join(f"{json.dumps(row)}\n" for row in rows[:7]) + '{"prompt": \n')
    output = start_training(project).ends_with(0).stderr
    assert "the reward 1e+200 for task 3 of agent is too large" in output
    validation = lines(project.folder / "run/metrics.jsonl")[0]
    assert (validation["val_scored"], validation["val_failed"]) == (7, 1)
    assert validation["val_reward_mean_high"] - validation["val_reward_mean_low"] == pytest.approx(1 / 8)
    saved = lines(project.folder / "run/episodes/validation_0.jsonl")
    assert [row["_ng_task_index"] for row in saved] == list(range(7))

    with (project.folder / "run/checkpoints/step_2/model.safetensors").open("r+b") as file:
        file.seek(-5000, os.SEEK_END)
        file.write(bytes(5000))
    refusal = start_training(project, "+max_steps=4").ends_with(2).stderr
    assert re.search(r"step_2 is damaged: model.safetensors .* the one before, run/checkpoints/step_1", refusal)
    assert (project.folder / "run/checkpoints/step_1").is_dir()


def test_our_example_rows_are_not_trained_on_by_accident(project):
    refusal = project.run("ng_train", "+config_paths=[configs/train_math.yaml]", status=2)
    assert "has no train dataset of its own" in refusal.stderr and "set train_fpath" in refusal.stderr


def test_an_edited_file_stops_training_before_its_rewards_are_learnt(project, guesser):
    write_task(project, guesser, max_steps=4)
    # The first verification after step 1 makes the edit.
    editing = """
        import os
        from pathlib import Path
        from ng_core import Environment, EnvironmentConfig

        class Config(EnvironmentConfig):
            gold: Path = Path("gold.txt")

        class Say(Environment):
            config: Config

            async def verify(self, response):
                if os.path.exists("run/episodes/step_1.jsonl") and not os.path.exists("edited"):
                    Path("edited").touch()
                    self.config.gold.write_text("0")
                return int(self.config.gold.read_text())
    """
    project.write("env.py", editing)
    gold = project.write("gold.txt", "1")
    assert f"env.gold has changed: {gold}" in start_training(project).ends_with(1).output
    gold.write_text("1")
    assert "resuming from run/checkpoints/step_" in start_training(project).ends_with(0).output
    assert [row["reward_mean"] for row in step_rows(project)] == [1] * 4
