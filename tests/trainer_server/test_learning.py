"""Reward rises, through the real mesh."""

import json
import os
from statistics import fmean, stdev

import pytest

from tests.support.project import REPOSITORY
from tests.support.training import held_out, lines, start_training, step_rows, write_task


def assert_learnt(project):
    before, *_, after = held_out(project).values()
    rewards = [row["reward_mean"] for row in step_rows(project)]
    assert before < 0.6, before
    assert after > 0.75, rewards
    assert fmean(rewards[-3:]) > fmean(rewards[:3]) + 0.3, rewards


def says(folder, prompt):
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    inputs = tokenizer.apply_chat_template([{"role": "user", "content": prompt}], return_tensors="pt")
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    return tokenizer.decode(model(input_ids=inputs["input_ids"]).logits[0, -1].argmax())


def test_a_synchronous_run_and_all_that_it_writes(project, guesser):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    offline = {"mode": "offline", "project": "colours"}
    trackers = {"tensorboard": True, "wandb": offline, "swanlab": offline}
    write_task(project, guesser, max_steps=12, validate_every=10, save_every=5, save_episodes=4, **trackers)
    project.env |= {"WANDB_ERROR_REPORTING": "false", "HOME": str(project.folder)}
    output, run = start_training(project).ends_with(0).stdout, project.folder / "run"
    assert_learnt(project)
    rows = step_rows(project)
    assert [row["step"] for row in rows] == list(range(1, 13))
    assert list(held_out(project)) == [0, 10, 12]
    assert all(row["logprob_abs_diff"] < 1e-4 and row["age_max"] == 0 and row["scored"] == 48 for row in rows)
    assert any(row["groups_skipped_share"] for row in rows)
    assert all(row["cache_hit_share"] > 0.5 and row["sampled_tokens_per_second"] > 0 for row in rows)
    assert rows[0]["update_mfu"] > 0 and rows[0]["peak_memory_gb"] > 0
    assert f"12{rows[-1]['reward_mean']:10.3f}" in output
    assert sorted(os.listdir(run / "checkpoints")) == ["step_10", "step_12"]
    assert not (run / ".rollmesh_sync").exists()
    assert [says(run / "final", f"say {colour}") for colour in ("red", "blue")] == ["red", "blue"]
    episodes = lines(run / "episodes/step_7.jsonl")
    assert len(episodes) == 4
    assert sorted(episodes, key=lambda row: row["advantage"]) == sorted(episodes, key=lambda row: row["reward"])
    assert any(row["advantage"] for step in range(1, 7) for row in lines(run / f"episodes/step_{step}.jsonl"))
    assert episodes[0]["episode"]["trajectories"][0]["advantages"] == [episodes[0]["advantage"]]
    validated = [row["reward"] for row in lines(run / "episodes/validation_0.jsonl")]
    first = lines(run / "metrics.jsonl")[0]
    assert (len(validated), fmean(validated)) == (30, first["val_reward_mean"])
    assert first["val_reward_stderr"] == pytest.approx(stdev(validated) / 30**0.5)
    assert set(episodes[0]["episode"]["trajectories"][0]["payload"]["sequences"][0]["versions"]) == {-1, 6}
    board = EventAccumulator(str(run / "tensorboard")).Reload().Scalars("reward_mean")
    assert [event.value for event in board] == pytest.approx([row["reward_mean"] for row in rows])
    for pattern in ("wandb/offline-run-*/*.wandb", "swanlab/*/*.swanlab"):
        assert b"val_reward_mean" in next(run.glob(pattern)).read_bytes()


@pytest.mark.training
def test_an_asynchronous_run_with_lora_and_weights_over_http(project, guesser):
    modes = {"max_staleness": 1, "loss": "decoupled_ppo", "weight_sync": "http", "max_refills": 2, "mini_batches": 2}
    write_task(project, guesser, max_steps=30, lora={"rank": 8}, kl_coefficient=0.001, **modes)
    start_training(project).ends_with(0)
    assert_learnt(project)
    rows, final = step_rows(project), project.folder / "run/final"
    assert any(row["age_max"] for row in rows)
    assert max(row["groups_refilled"] for row in rows) == 2
    assert rows[0]["kl"] < rows[-1]["kl"]
    assert [says(final, f"say {colour}") for colour in ("red", "blue")] == ["red", "blue"]
    assert json.loads((final / "adapter/adapter_config.json").read_text())["r"] == 8


@pytest.mark.slow
@pytest.mark.parametrize(
    "fields",
    [
        {"loss": "gspo", "mini_batches": 2},
        {"loss": "cispo", "learning_rate_schedule": "cosine", "mask_cut_replies": True},
        {"advantage": "gae", "group_size": 1, "groups_per_step": 48},
        {"responses_create_params": {"top_k": 3, "top_p": 0.9}},
    ],
    ids=["gspo", "cispo", "critic", "cut"],
)
def test_each_algorithm_learns(project, guesser, fields):
    write_task(project, guesser, max_steps=20, **fields)
    start_training(project).ends_with(0)
    assert_learnt(project)
    assert all(row["logprob_abs_diff"] < 1e-4 for row in step_rows(project))


@pytest.mark.training
def test_a_multi_turn_tool_task(project, guesser):
    write_task(project, guesser, tools=True, max_steps=40, save_episodes="all")
    start_training(project).ends_with(0)
    assert_learnt(project)
    assert all(row["logprob_abs_diff"] < 1e-4 for row in step_rows(project))
    episodes = lines(project.folder / "run/episodes/step_40.jsonl")
    sequences = [row["episode"]["trajectories"][0]["payload"]["sequences"] for row in episodes if row["reward"]]
    assert fmean(len(sequence["turns"]) for [sequence] in sequences) > 1.8


@pytest.mark.training
def test_sources_with_their_own_weights_sizes_limits_and_turn_rewards(project, guesser):
    sources = {
        "say": {"agent": "agent", "weight": 2, "group_size": 2, "max_prompt_tokens": 6, "train_fpath": "mixed.jsonl"},
        "cut": {"agent": "other", "group_size": 3, "max_sequence_tokens": 6, "train_fpath": "train.jsonl"},
    }
    sources["cut"]["responses_create_params"] = {"temperature": 0.5}
    config = write_task(project, guesser, max_steps=2, sources=sources, advantage="raw", save_episodes="all")
    project.write("mixed.jsonl", [{"prompt": "say" + " red" * words, "colour": "red"} for words in (1, 2, 1, 3)])
    project.write(
        "turns.py",
        """
        from ng_core import Environment, Verdict

        class Turns(Environment):
            async def verify(self, response): return Verdict(reward=7, turn_rewards=[0])
        """,
    )
    config["turns"] = {"resources_servers": {"turns": {"entrypoint": "turns.py"}}}
    config["other"] = {"responses_api_agents": {"simple_agent": {"model_server": "model", "resources_server": "turns"}}}
    project.write("mesh.yaml", config)
    start_training(project).ends_with(0)
    rows = step_rows(project)
    assert all(row["cut/reward_mean"] == 7 and row["say/reward_mean"] <= 1 for row in rows)
    assert all(row["say/scored"] / 2 + row["cut/scored"] / 3 == 6 and row["logprob_abs_diff"] < 1e-4 for row in rows)
    assert sum(row["say/too_long"] for row in rows) > 0 == sum(row["failed"] for row in rows)
    for row in lines(project.folder / "run/episodes/step_1.jsonl"):
        [trajectory] = row["episode"]["trajectories"]
        [sequence] = trajectory["payload"]["sequences"]
        [turn] = sequence["turns"]
        if row["source"] == "cut":
            assert (len(sequence["ids"]), turn["temperature"], trajectory["turn_rewards"]) == (6, 0.5, [0])
        else:
            assert (turn["start"] <= 6, turn["temperature"]) == (True, 1)


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("seed", [0, 1, 2])
def test_the_quick_start(project, seed):
    del project.env["OMP_NUM_THREADS"]
    recipe = "+config_paths=[configs/train_quickstart.yaml]"
    project.start("ng_train", recipe, "+output_dir=run", f"+seed={seed}").ends_with(0, seconds=1700)
    assert held_out(project)[0] < 0.45
    assert held_out(project)[20] >= 0.75


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_ppo_with_a_critic_learns_the_quick_starts_task(project):
    del project.env["OMP_NUM_THREADS"]
    recipe = "+config_paths=[configs/train_quickstart.yaml]"
    project.start("ng_train", recipe, "+output_dir=run", "+trainer.advantage=gae").ends_with(0, seconds=1700)
    assert held_out(project)[0] < 0.45
    assert held_out(project)[20] >= 0.75


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_the_conversation_recipe(project):
    del project.env["OMP_NUM_THREADS"]
    project.start("ng_train", "+config_paths=[configs/train_conversation.yaml]", "+output_dir=run").ends_with(0, 1700)
    before, after = held_out(project).values()
    assert after - before >= 0.15


@pytest.mark.training
def test_the_maths_recipe_on_a_users_own_files(project, guesser):
    project.write("mine.csv", "question,answer\nWhat is 2 + 2?,4\nWhat is 3 + 3?,6\n")
    validation = REPOSITORY / "resources_servers/library_judge_math/data/example.jsonl"
    files = ["+train_fpath=mine.csv", f"+validation_fpath={validation}", f"+model_name={guesser}"]
    short = ["+max_steps=1", "+policy_model.max_new_tokens=3", "+trainer.groups_per_step=2", "+trial_name=mine"]
    project.run("ng_train", "+config_paths=[configs/train_math.yaml]", *files, *short)
    run = project.folder / "results/math/mine"
    assert [row.get("scored") or row["val_scored"] for row in lines(run / "metrics.jsonl")] == [8, 16, 8]
    assert {row["expected_answer"] for row in lines(run / "episodes/step_1.jsonl")} == {"4", "6"}
