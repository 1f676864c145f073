"""The rows that LIBERO and ManiSkill make, what their configs refuse, and whole runs on those rows."""

import re
import shlex

import imageio_ffmpeg
import pytest
from pydantic import ValidationError

from resources_servers.libero.app import Libero
from resources_servers.libero.config import LiberoConfig
from resources_servers.maniskill.config import ManiSkillConfig
from resources_servers.simulation import graphics
from tests.support.project import REPOSITORY
from tests.support.simulators import use_simulator
from tests.support.training import lines, start_training, step_rows


def test_liberos_rows():
    config = LiberoConfig(suite="libero_goal")
    assert [len(list(Libero.generate_tasks(config, split))) for split in ("train", "validation")] == [10, 500]
    config = LiberoConfig(suite="libero_goal", tasks=[7], validation_states=2, hold_out=True)
    [train] = Libero.generate_tasks(config, "train")
    assert train == {"task": "libero_goal/7", "reset_options": {"suite": "libero_goal", "task": 7, "first_state": 2}}
    assert [(row["seed"], row["num_envs"]) for row in Libero.generate_tasks(config, "validation")] == [(0, 1), (1, 1)]


@pytest.mark.parametrize(
    ("config", "fields", "cause"),
    [
        (LiberoConfig, {"tasks": [3, 10]}, "libero_spatial has the tasks 0 to 9, and not 10"),
        (LiberoConfig, {"hold_out": True}, "no state to train on"),
        (ManiSkillConfig, {"env_kwargs": {"obs_mode": "rgbd"}}, "the field obs_mode sets it"),
        (ManiSkillConfig, {"obs_mode": "state", "image_size": [8, 8]}, "has no camera"),
    ],
)
def test_what_is_refused(config, fields, cause):
    with pytest.raises(ValidationError, match=cause):
        config(**fields)


@pytest.mark.parametrize(
    ("device", "has_gpu", "chosen"),
    [
        ("auto", True, {"MUJOCO_GL": "egl", "MUJOCO_EGL_DEVICE_ID": "3"}),
        ("auto", False, {"MUJOCO_GL": "osmesa"}),
        ("cpu", True, {"MUJOCO_GL": "osmesa"}),
    ],
)
def test_mujoco_draws_on_the_gpu_that_it_was_given(monkeypatch, device, has_gpu, chosen):
    with monkeypatch.context() as patch:
        patch.setattr(graphics, "has_gpu", lambda: has_gpu)
        patch.setattr(graphics.ctypes.util, "find_library", lambda name: name)
        patch.setattr(graphics.os, "environ", variables := {"CUDA_VISIBLE_DEVICES": "3,4"})
        graphics.choose_mujoco_gl(device)
    assert variables == {"CUDA_VISIBLE_DEVICES": "3,4"} | chosen


@pytest.mark.slow
@pytest.mark.simulators
@pytest.mark.parametrize(
    ("name", "fields", "instruction"),
    [
        ("libero", {"idle_steps": 1}, "pick up the alphabet soup and place it in the basket"),
        ("maniskill", {"validation_rows": 2}, "Pick up the cube."),
    ],
)
def test_a_run_needs_no_dataset_and_films_its_validations(project, name, fields, instruction):
    fields = use_simulator(project, name) | fields | {"max_episode_steps": 5, "max_envs": 2}
    model = {"resources_server": "env", "network": "cnn", "chunk_size": 2}
    agent = {"model_server": "model", "resources_server": "env", "num_envs": 2, "rollout_steps": 4}
    trainer = {"model_server": "model", "embodied": True, "advantage": "gae", "max_steps": 2}
    config = {
        "env": {"resources_servers": {name: fields}},
        "model": {"responses_api_models": {"action_model": model}},
        "agent": {"responses_api_agents": {"embodied_agent": agent | {"video_dir": "run/videos"}}},
        "trainer": {"trainer_server": {"policy_trainer": trainer | {"group_size": 1, "groups_per_step": 1}}},
    }
    project.write("mesh.yaml", config | {"output_dir": "run"})
    start_training(project).ends_with(0)
    assert [(row["environment_steps"], row["logprob_abs_diff"] < 1e-3) for row in step_rows(project)] == [(14, 1)] * 2
    first, _ = lines(project.folder / "run/episodes/validation_2.jsonl")
    assert (first["instruction"], first["metrics"]["success_rate"]) == (instruction, 0)
    assert imageio_ffmpeg.count_frames_and_secs(first["video"])[0] == 6
    validations = [f"run/episodes/validation_{step}.jsonl" for step in (0, 2)]
    table = project.run("ng_compare", *validations, "+by=task").stdout
    assert first["task"] in table


@pytest.mark.slow
@pytest.mark.simulators
def test_the_manuals_libero_example(project):
    use_simulator(project, "libero")
    page = (REPOSITORY / "docs/simulators.md").read_text()
    project.write("libero.yaml", re.search(r"```yaml\n(.*?)```", page, re.DOTALL)[1])
    printed = project.run(*shlex.split(re.search(r"```sh\n(.*)", page)[1])).stdout
    assert "libero_object/1" in printed
    rows = project.records("results/rollouts.jsonl")
    assert [row["instruction"].split()[3] for row in rows] == ["alphabet", "alphabet", "cream", "cream"]
