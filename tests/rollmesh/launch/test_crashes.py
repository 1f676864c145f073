"""What a run does when a server's process dies, or the whole job is told to end."""

import os

import pytest

from tests.support.project import free_port, mesh, wait_for
from tests.support.training import start_training, step_rows, write_task

CRASHING = """
    import os, pathlib, signal, time
    from ng_core import Environment
    from rules import REWARD

    class Crashing(Environment):
        def verify(self, response):
            if self.task.n in (7, 8, 31):
                {before}
                os.kill(os.getpid(), signal.SIGSEGV)
            return REWARD
"""


def write_crashing(project, before="pass"):
    project.write("rules.py", "REWARD = 1")
    project.write("env.py", CRASHING.format(before=before))
    project.write("mesh.yaml", mesh({"mock_model": {}}, {"mine": {"entrypoint": "env.py"}}, max_restarts=2))
    project.prompts(40)


@pytest.mark.faults
def test_rows_that_crash_their_server_fail_alone(project):
    write_crashing(project)
    project.collect("+max_attempts=2", status=1)
    assert [record["reward"] for record in project.records()] == [1] * 37
    assert [failure["_ng_task_index"] for failure in project.failures()] == [7, 8, 31]
    assert all("ran alone" in failure["error"]["message"] for failure in project.failures())


@pytest.mark.faults
def test_a_server_does_not_come_back_with_edited_code(project):
    # Scores are saved a moment after they arrive.
    wait = "while len(open('out.jsonl').readlines()) < 7: time.sleep(0.05)"
    write_crashing(project, before=f"{wait}\n{' ' * 16}pathlib.Path('rules.py').write_text('REWARD = 0.5')")
    output = project.collect("+num_samples_in_parallel=1", status=1).stderr
    assert "would come back as another version: imported module rules has changed" in output
    assert [record["reward"] for record in project.records()] == [1] * 7


@pytest.mark.faults
def test_a_containers_server_asks_the_config_service_what_has_changed(project):
    write_crashing(project)
    (project.folder / "s/env").mkdir(parents=True)
    nobody = f"+head_server.url=http://127.0.0.1:{free_port()}"
    project.start("python", "-m", "ng_cli.compose.config_service", "s", "+config_paths=[mesh.yaml]", nobody)
    server = project.start("python", "-m", "ng_cli.compose.server_service", "s/env").ready()
    [first] = server.descendants()
    first.kill()
    [second] = wait_for(lambda: [process for process in server.descendants() if process != first])
    project.write("rules.py", "REWARD = 0.5")
    second.kill()
    assert "imported module rules has changed" in server.ends_with(1).stderr


@pytest.mark.training
def test_sigterm_to_every_process_of_a_job_saves_a_checkpoint(project, guesser):
    write_task(project, guesser, max_steps=1000, save_every=1000, groups_per_step=2)
    training = start_training(project)
    wait_for(lambda: len(step_rows(project)) >= 2 and "Step" in training.stdout, 200)
    for process in [*training.descendants(), training.process, training.process]:
        process.terminate()
    assert "restarting it" not in training.ends_with(1).output
    assert os.listdir(project.folder / "run/checkpoints") == [f"step_{step_rows(project)[-1]['step']}"]
