"""SFT and DPO, through the real mesh."""

import pytest

from tests.support.project import mesh
from tests.support.training import COLOURS, LOOK, held_out, lines, start_training, step_rows, write_task

TOOLS = [{"type": "function", "function": {"name": "look"}}]


def says(colour):
    return {"role": "assistant", "content": colour}


def asked(colour):
    return [{"role": "user", "content": f"say {colour}"}]


def validations(project):
    return [row for row in lines(project.folder / "run/metrics.jsonl") if "val_seconds" in row]


@pytest.mark.training
def test_sft_needs_no_agent_leaves_out_what_it_cannot_learn_and_resumes(project, guesser):
    chats = [{"messages": [*asked(colour), says(colour)]} for colour in COLOURS * 4]
    odd = [{"messages": [*asked("red"), says(reply)]} for reply in ("red<end>blue", "red " * 300)]
    project.write("chats.jsonl", [*chats, *odd])
    project.write("held_out.csv", "prompt,completion\nsay red,red\nsay blue,blue\n")
    arguments = ["+config_paths=[configs/train_sft.yaml]", f"+model_name={guesser}", "+output_dir=run"]
    arguments += ["+train_fpath=chats.jsonl", "+validation_fpath=held_out.csv", "+trainer.learning_rate=3e-3"]
    assert "Val loss" in project.run("ng_train", *arguments, "+max_steps=10").stdout
    project.run("ng_train", *arguments, "+max_steps=20")
    rows = step_rows(project)
    assert [(row["step"], row["epoch"]) for row in rows] == [(step, step) for step in range(1, 21)]
    assert {(row["examples"], row["examples_failed"], row["examples_too_long"]) for row in rows} == {(12, 1, 1)}
    assert {row["trained_tokens"] for row in rows} == {24}
    assert rows[-1]["loss"] < rows[0]["loss"] / 3 and "reward_mean" not in rows[0]
    assert validations(project)[-1]["val_loss"] < validations(project)[0]["val_loss"] / 3
    assert {failure["line"] for failure in lines(project.folder / "run/failures.jsonl")} == {13}


@pytest.mark.slow
@pytest.mark.parametrize("fields", [{}, {"lora": True, "ranks": 2}])
def test_sft_with_an_agent_teaches_a_tool_and_validates_by_reward(project, guesser, fields):
    config = write_task(project, guesser, tools=True, loss="sft", max_steps=30, train_fpath="chats.jsonl", **fields)
    del config["trainer"]["trainer_server"]["policy_trainer"]["groups_per_step"]
    project.write("mesh.yaml", config)
    calling = {"role": "assistant", "content": LOOK}
    chats = [[{"role": "user", "content": "guess"}, calling, {"role": "tool", "content": c}, says(c)] for c in COLOURS]
    project.write("chats.jsonl", [{"messages": messages, "tools": TOOLS} for messages in chats])
    start_training(project, "+check=true").ends_with(0)
    start_training(project).ends_with(0)
    before, after = held_out(project).values()
    assert before < 0.6 < 0.85 < after


@pytest.mark.slow
def test_both_losses_take_what_ng_export_writes(project, guesser):
    config = write_task(project, guesser)
    project.write("collect.yaml", mesh(*(next(iter(config[key].values())) for key in ("model", "env"))))
    collecting = ("+input_jsonl_fpath=train.jsonl", "+output_jsonl_fpath=out.jsonl", "+num_repeats=4", "+seed=0")
    project.run("ng_collect_rollouts", "+config_paths=[collect.yaml]", *collecting)
    for loss, form, metric in (("sft", "sft", "val_loss"), ("dpo", "preference", "val_loss")):
        project.run("ng_export", "out.jsonl", f"+export.format={form}")
        files = (f"+train_fpath=out_{form}.jsonl", f"+validation_fpath=out_{form}.jsonl", f"+model_name={guesser}")
        short = ("+max_steps=10", "+trainer.learning_rate=2e-3", "+output_dir=run", "+overwrite=true")
        project.run("ng_train", f"+config_paths=[configs/train_{loss}.yaml]", *files, *short)
        before, after = validations(project)
        assert after[metric] < 0.9 * before[metric] and not after["val_examples_failed"]
    assert after["val_preference_accuracy"] > 0.9


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_the_recipe_from_no_tool_call_to_the_right_one(project):
    del project.env["OMP_NUM_THREADS"]
    project.start("ng_train", "+config_paths=[configs/train_tools_sft.yaml]").ends_with(0, 600)
    project.start("ng_train", "+config_paths=[configs/train_tools_rl.yaml]", "+output_dir=run").ends_with(0, 1100)
    untaught, *_, taught = lines(project.folder / "results/tools/sft/metrics.jsonl")
    assert untaught["val_called"] < 0.1 < 0.9 < taught["val_called"]
    assert validations(project)[-1]["val_reward_mean"] > taught["val_reward_mean"] + 0.08
