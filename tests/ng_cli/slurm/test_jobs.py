"""Jobs on a real Slurm."""

import pytest

from tests.support.project import mesh
from tests.support.slurm import slurm_project
from tests.support.training import step_rows, write_task

pytestmark = [pytest.mark.slurm, pytest.mark.timeout(900)]
# After its first calls, it waits for the test.
HELD = """
    import asyncio, os
    from ng_core import Environment

    calls = 0

    class Held(Environment):
        async def verify(self, response):
            global calls
            calls += 1
            while calls > CALLS and not os.path.exists("go"):
                await asyncio.sleep(0.05)
            return REWARD
"""
COLLECT = ("ng_collect_rollouts", "+config_paths=[mesh.yaml]", "+input_jsonl_fpath=in.jsonl")
COLLECT += ("+output_jsonl_fpath=out.jsonl", "+overwrite=true")


@pytest.fixture
def project(tmp_path):
    with slurm_project(tmp_path) as project:
        yield project


def start_collection(project, *options):
    project.write("env.py", HELD.replace("CALLS", "3").replace("REWARD", "1"))
    project.write("mesh.yaml", mesh({"mock_model": {"replies": ["Hi."]}}, {"held": {"entrypoint": "env.py"}}))
    project.prompts(6)
    job = project.submit(*options, *COLLECT)
    project.wait(job, lambda: project.lines_so_far() == 3)
    return job


def assert_goes_on(project, job):
    saved = (project.folder / "out.jsonl").read_bytes()
    project.wait(job, lambda: project.job(job)["Restarts"] == "1")
    project.write("go", "")
    project.ends_as(job, "COMPLETED")
    project.assert_each_scored_once(6)
    assert (project.folder / "out.jsonl").read_bytes().startswith(saved)


def test_a_collection_that_is_warned_is_requeued_and_goes_on(project):
    job = start_collection(project)
    project.slurm("scancel", "--batch", "--signal=USR1", job)
    assert_goes_on(project, job)


@pytest.mark.slow
def test_at_its_time_limit(project):
    job = start_collection(project, "--time=2", "--seconds-to-save=60")
    assert_goes_on(project, job)


@pytest.mark.slow
def test_a_cancelled_job_stays_cancelled(project):
    job = start_collection(project)
    project.slurm("scancel", job)
    project.ends_as(job, "CANCELLED")
    assert project.job(job)["Restarts"] == "0"
    assert not project.machines[0].processes("rollmesh.launch.child")


@pytest.mark.slow
def test_training_on_two_nodes_is_pre_empted_and_records_each_step_once(project, guesser):
    write_task(project, guesser, groups_per_step=2, group_size=4, max_steps=4, save_every=100)
    # The first validation, and two steps.
    project.write("env.py", HELD.replace("CALLS", "30 + 16").replace("REWARD", "calls % 2"))
    placement = "+cluster={n_gpus_per_node:0,component_placement:{actor:all,rollout:1}}"
    job = project.submit("--nodes=2", "ng_train", "+config_paths=[mesh.yaml]", placement, "+env.entrypoint=env.py")
    project.wait(job, lambda: len(step_rows(project)) == 2)
    assert all(machine.processes("trainer_server.distributed.rank") for machine in project.machines)
    saved = step_rows(project)

    project.slurm("sbatch", "--partition=urgent", "--nodes=2", "--wrap=touch go")
    project.ends_as(job, "COMPLETED")
    assert project.job(job)["Restarts"] == "1"
    assert [row["step"] for row in step_rows(project)] == [1, 2, 3, 4]
    assert step_rows(project)[:2] == saved
    assert not any(machine.processes("raylet") for machine in project.machines)
