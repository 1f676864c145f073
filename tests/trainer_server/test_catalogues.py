"""Other people's environments in one training run."""

import json
import shutil

import pytest

from tests.support.nemo_gym import foreign_processes, nemo_gym_python
from tests.support.project import wait_for
from tests.support.training import held_out, lines, step_rows

pytestmark = [pytest.mark.catalogues, pytest.mark.timeout(900)]
SOURCES = ("nemo_gym", "sums", "game")
# The model can't solve these tasks. With this, every reply has an advantage all the same, and so is trained on.
ALWAYS = """
    def always(returns, tokens):
        return [[[0.1 for _ in turns] for turns in group] for group in returns]
"""


def with_long_context(model, folder):
    shutil.copytree(model, folder)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 4096}))
    return folder


def test_three_catalogues_train_one_model_through_a_kill_of_the_foreign_server(project, guesser):
    project.write("mine.py", ALWAYS)
    trainer = {"advantage": "mine.py:always", "groups_per_step": 8, "group_size": 2, "save_episodes": "all"}
    changes = {
        "config_paths": ["configs/train_catalogues.yaml"],
        "nemo_gym_python": str(nemo_gym_python()),
        "policy_model": {"model_name": str(with_long_context(guesser, project.folder / "model")), "max_new_tokens": 8},
        "reasoning_gym": {"train_size": 50, "validation_size": 4},
        "textarena": {"train_size": 50, "validation_size": 4},
        "trainer": trainer | {"max_steps": 6, "validate_every": None},
    }
    project.write("mesh.yaml", changes)
    training = project.start("ng_train", "+config_paths=[mesh.yaml]", "+output_dir=run")
    wait_for(lambda: step_rows(project) or training.process.poll() is not None, 600)
    assert training.process.poll() is None, training.output
    [foreign] = foreign_processes(training)
    foreign.kill()
    assert "restarting it" in training.ends_with(0, 600).output

    steps = step_rows(project)
    assert [step["step"] for step in steps] == [1, 2, 3, 4, 5, 6]
    assert all(step["logprob_abs_diff"] < 1e-3 and step["failed"] == 0 for step in steps)
    assert all(step[f"{source}/scored"] for step in steps for source in SOURCES)
    assert list(held_out(project)) == [0, 6]

    # Only the policy's own replies carry loss, and none of the environment's turns.
    for row in lines(project.folder / "run/episodes/step_6.jsonl"):
        [trajectory] = row["episode"]["trajectories"]
        sequences = trajectory["payload"]["sequences"]
        assert sum(sum(sequence["loss_mask"]) for sequence in sequences) == row["response"]["usage"]["output_tokens"]
