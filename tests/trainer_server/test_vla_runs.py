"""Whole runs of vision-language-action models: the small recipes, and the shipped ones scaled down."""

import pytest

from ng_core.config.load import load_config
from tests.support.simulators import use_simulator
from tests.support.training import held_out, lines, step_rows

SMALL = "+config_paths=[configs/train_pi0_small.yaml]"
VALIDATION = "+input_jsonl_fpath=resources_servers/gymnasium_env/data/pointing_validation.jsonl"
GREEDY = "+responses_create_params.temperature=0"
NEW_MODEL = {"model_name": None, "new_model": {}}
SHORT = {"max_steps": 2, "groups_per_step": 1, "validation_limit": 1, "entropy_coefficient": 0.01}
# The recipe, its simulator, and what else must change with the model.
SHIPPED = [
    ("pi05_libero", "libero", {"tokenizer": None}),
    ("openvla_oft_libero", "libero", {"unnorm_key": None}),
    ("openvla_maniskill", "maniskill", {"unnorm_key": None, "cameras": {"base": "base_camera"}}),
]


def success_of(project, config, *arguments):
    project.run("ng_collect_rollouts", config, GREEDY, "+output_jsonl_fpath=out.jsonl", "+overwrite=true", *arguments)
    return project.metrics()["mean_reward"]


@pytest.mark.robots
def test_a_warm_start_comes_first_logs_apart_and_is_not_repeated(project):
    vla = {"warm_start": {"steps": 30, "batch_size": 8, "kwargs": {"episodes": 20}}}
    trainer = {"vla": vla, "group_size": 2, "validation_limit": 2, "advantage": "gae", "max_steps": 2}
    project.write("less.yaml", {"trainer": trainer, "pointing_agent": {"num_envs": 4}, "output_dir": "run"})
    config = "+config_paths=[configs/train_pi0_small.yaml,less.yaml]"
    project.run("ng_train", config)
    warm_start = lines(project.folder / "run/warm_start.jsonl")
    assert [row["step"] for row in warm_start] == [20, 30]
    assert list(held_out(project)) == [0, 2]
    assert [row["failed"] for row in step_rows(project)] == [0, 0]
    assert max(row["logprob_abs_diff"] for row in step_rows(project)) < 1e-4

    # As after a kill in the first steps.
    (project.folder / "run/checkpoints/step_2").rename(project.folder / "step_2")
    (project.folder / "run/final").rename(project.folder / "final")
    project.run("ng_train", config, "+max_steps=1")
    assert lines(project.folder / "run/warm_start.jsonl") == warm_start
    assert list(held_out(project)) == [0, 1]


@pytest.mark.slow
@pytest.mark.timeout(2400)
@pytest.mark.parametrize("recipe", ["pi0_small", "openvla_small"])
def test_a_small_model_learns_a_task_that_needs_its_picture_and_its_instruction(project, recipe):
    config = f"+config_paths=[configs/train_{recipe}.yaml]"
    project.start("ng_train", config, "+output_dir=run").ends_with(0, seconds=2000)
    first, *_, last = held_out(project).values()
    assert last >= first + 0.2
    final = ("+policy_model.model_name=run/final", "~policy_model.new_model")
    assert success_of(project, config, VALIDATION, *final) == pytest.approx(last, abs=0.01)
    best = (VALIDATION, "+policy_model.weights=run/best")
    assert success_of(project, config, *best) == pytest.approx(max(held_out(project).values()), abs=0.01)
    blind = success_of(project, config, VALIDATION, *final, "+pointing.env_kwargs.blank=true")
    rows = [{"prompt": ".", "reset_options": {"colour": ("red", "blue")[n % 2]}, "seed": 100 * n} for n in range(16)]
    deaf = success_of(project, config, f"+input_jsonl_fpath={project.write('untold.jsonl', rows)}", *final)
    print(f"{first:.2f} before, {last:.2f} after, {blind:.2f} without the picture, {deaf:.2f} without the instruction")
    assert max(blind, deaf) < last - 0.2


@pytest.mark.slow
@pytest.mark.simulators
@pytest.mark.timeout(1200)
@pytest.mark.parametrize(("recipe", "simulator", "model"), SHIPPED, ids=[recipe for recipe, *_ in SHIPPED])
def test_a_shipped_recipe_runs_scaled_down_in_the_real_simulator(project, recipe, simulator, model):
    small = use_simulator(project, simulator) | {"max_episode_steps": 12}
    small |= {"validation_states": 1} if simulator == "libero" else {"control_mode": "pd_ee_delta_pose"}
    robot = {"num_envs": 1} | ({"rollout_steps": 16} if simulator == "maniskill" else {})
    trainer = SHORT | {"group_size": 2, "num_samples_in_parallel": 1}
    project.write(
        "less.yaml", {"simulator": small, "policy_model": NEW_MODEL | model, "robot": robot, "trainer": trainer}
    )
    config = f"+config_paths=[configs/train_{recipe}.yaml,less.yaml]"
    project.start("ng_train", config, "~cluster", "+output_dir=run").ends_with(0, seconds=1000)
    assert list(held_out(project)) == [0, 2]
    for row in step_rows(project):
        assert (row["failed"], row["updates_skipped"]) == (0, 0)
        assert row["environment_steps"] >= 24
        assert row["logprob_abs_diff"] < 1e-4
    # A random policy earns nothing, so only the entropy has a gradient. That of flow-SDE is fixed.
    assert (step_rows(project)[-1]["grad_norm"] > 0) == ("openvla" in recipe)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("+policy_model.model_name=a/b", "give either this or new_model"),
        ("+policy_model.temperature=2", "temperature: does not apply to pi0"),
        ("+policy_model.family=openvla", "flow: does not apply to openvla"),
        ("+policy_model.family=openvla ~policy_model.flow +trainer.vla.trains=expert", "has no action expert"),
        ("+policy_model.model_type=openpi", "use `vla_model`"),
        ("+trainer.vla=false", "needs `vla: true`"),
        ("+trainer.dtype=float16", "trains in bfloat16 or float32"),
        ("+trainer.kl_coefficient=0.1", "kl_coefficient: is for language models"),
        ("+trainer.backend=megatron", "needs `backend: torch`"),
    ],
)
def test_what_does_not_apply_is_refused(project, arguments, message):
    [error] = load_config([SMALL, *arguments.split()]).errors
    assert message in str(error)
