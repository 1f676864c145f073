"""Training on pictures, through the real mesh."""

import pytest

from tests.support.models import engine_fields
from tests.support.network import only_loopback
from tests.support.pictures import noise
from tests.support.project import mesh
from tests.support.training import held_out, lines, start_training, step_rows
from tests.support.vision_models import Prompts, Reference, asking, picture, save_vision_model

ENVIRONMENT = """
    from pathlib import Path

    from ng_core import Environment, Picture

    class Gallery(Environment):
        has_shown = False

        def user_turn(self, response):
            if not self.has_shown:
                self.has_shown = True
                return ["And this?", Picture(Path("2.png"))]

        def verify(self, response):
            return len(response.output_text) % 3
"""


def write_pictures(project):
    for seed in range(3):
        noise(seed, 16, 16 + 8 * seed).save(project.folder / f"{seed}.png")


def write_mesh(project, model, engine=None, **trainer):
    """Two turns, each with a picture. Common letters stop a reply, since a random model would write on and on."""
    write_pictures(project)
    project.write("env.py", ENVIRONMENT)
    project.write("in.jsonl", [{"prompt": "<image>What?", "images": [f"{seed}.png"]} for seed in range(2)])
    name, fields = engine or ("transformers_model", {})
    policy = {name: {"model_name": str(model), "max_new_tokens": 40, **fields}}
    agent = {"datasets": [{"type": "train", "jsonl_fpath": "in.jsonl"}]}
    fields = {"model_server": "model", "learning_rate": 1e-3, "groups_per_step": 2, "group_size": 4, "max_steps": 2}
    fields |= {"responses_create_params": {"stop": list("aeiouAEIOU012345")}} | trainer
    trainer = {"trainer_server": {"policy_trainer": fields}}
    config = mesh(policy, {"gallery": {"entrypoint": "env.py"}}, agent, trainer=trainer, output_dir="run")
    project.write("mesh.yaml", config)
    return config


def assert_trained_on_both_pictures(project, gap):
    rows = step_rows(project)
    assert len(rows) == 2
    assert all(row["logprob_abs_diff"] < gap and row["grad_norm"] > 0 for row in rows)
    episodes = [row["episode"] for row in lines(min((project.folder / "run/episodes").glob("step_*.jsonl")))]
    sequences = [sequence for one in episodes for sequence in one["trajectories"][0]["payload"]["sequences"]]
    assert max((len(sequence["turns"]), len(sequence["pictures"])) for sequence in sequences) == (2, 2)


@pytest.mark.parametrize(
    ("family", "fields"),
    [
        pytest.param("qwen3_vl", {}, marks=pytest.mark.training),
        pytest.param("idefics3", {"lora": {"rank": 2}, "kl_coefficient": 0.1}, marks=pytest.mark.slow),
        pytest.param("qwen2_5_vl", {"freeze_vision_tower": True, "weight_sync": "folder"}, marks=pytest.mark.slow),
        pytest.param("gemma3", {"teacher": "teacher"}, marks=pytest.mark.slow),
    ],
)
def test_a_conversation_with_pictures(project, vision_model, family, fields):
    config = write_mesh(project, vision_model(family), **fields)
    if "teacher" in fields:
        project.write("mesh.yaml", config | {"teacher": config["model"]})
    start_training(project).ends_with(0)
    assert_trained_on_both_pictures(project, 1e-4)
    if "teacher" in fields:
        assert abs(step_rows(project)[0]["agent/teacher_kl"]) < 1e-4, "it is the student's own first weights"
    messages = [asking(picture(0), "What?")]
    final = project.folder / "run/final"
    assert Reference(final).inputs(messages)["input_ids"][0].tolist() == Prompts(vision_model(family))(messages).ids


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize(("family", "patch"), [("qwen2_5_vl", 14), ("qwen3_vl", 16)])
@pytest.mark.parametrize("engine", ["sglang", "vllm"])
def test_a_launched_engine_sees_what_the_trainer_does(project, engine, family, patch):
    # SGLang takes patches of any other size than the published one for embeddings.
    model = save_vision_model(project.folder / "model", family, patch=patch)
    # A random model samples an image token now and then, and its next turn is then refused.
    write_mesh(project, model, (f"{engine}_model", engine_fields(engine)), max_failure_rate=0.9)
    with only_loopback():
        start_training(project).ends_with(0, seconds=800)
    assert_trained_on_both_pictures(project, 1e-3)


@pytest.mark.slow
def test_sft_learns_what_only_the_picture_tells(project, vision_model):
    write_pictures(project)
    noise(3, 16, 16).save(project.folder / "3.png")
    chats = [{"prompt": "<image>Name?", "images": [f"{seed}.png"], "completion": str(seed)} for seed in (0, 3)]
    project.write("chats.jsonl", chats)
    arguments = ["+config_paths=[configs/train_sft.yaml]", f"+model_name={vision_model('qwen3_vl')}", "+output_dir=run"]
    project.run("ng_train", *arguments, "+train_fpath=chats.jsonl", "+trainer.learning_rate=5e-3", "+max_steps=80")
    # Blind, one of its two tokens would cost ln 2.
    assert step_rows(project)[-1]["loss"] < 0.15


@pytest.mark.slow
@pytest.mark.timeout(1500)
@pytest.mark.parametrize("seed", [0, 1, 2])
def test_the_recipe_learns_to_look(project, seed):
    recipe = ("+config_paths=[configs/train_vision.yaml]", "+output_dir=run", f"+seed={seed}")
    project.start("ng_train", *recipe).ends_with(0, seconds=1500)
    before, *_, after = held_out(project).values()
    assert after - before >= 0.25
    assert all(row["logprob_abs_diff"] < 1e-3 for row in step_rows(project))
