"""What a run deletes, replaces and trusts in its folder."""

import os
import shutil
from pathlib import Path

import pytest

from ng_core.protocol.errors import RunError, UsageError
from tests.support.training import lines
from trainer_server.best import Best
from trainer_server.storage.run_folder import RunFolder

STORED = Path(__file__).with_name("format_1") / "run"


def write(folder):
    (folder / "model.safetensors").write_bytes(b"weights" * 100)
    (folder / "model.safetensors").chmod(0o600)


def save(run, *steps, keep_last=2):
    for step in steps:
        run.checkpointer.save_checkpoint({"step": step, "id": "x", "data": {}, "fingerprint": {}}, write)
        run.checkpointer.prune(keep_last, None)


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def stored_run(tmp_path):
    """With one time stamp for all its files, whenever Git wrote them."""
    for path in shutil.copytree(STORED, tmp_path / "run").rglob("*"):
        os.utime(path, (0, 0))
    return RunFolder(tmp_path / "run")


@pytest.fixture
def run(tmp_path):
    run = RunFolder(tmp_path / "run")
    run.begin(None, {}, None)
    yield run
    run.close()


@pytest.mark.parametrize(
    "harm",
    [
        lambda file: file.write_bytes(b"weights" * 50 + bytes(350)),
        lambda file: os.truncate(file, 100),
        lambda file: file.unlink(),
        lambda file: file.with_name("trainer_state.json").write_text("{"),
    ],
)
def test_a_damaged_checkpoint_is_named_with_the_one_before(run, harm):
    save(run, 1, 2)
    assert run.checkpointer.verified_checkpoint().name == "step_2"
    harm(run.path / "checkpoints/step_2/model.safetensors")
    with pytest.raises(UsageError, match=r"step_2 is damaged: .* the one before, .*step_1"):
        run.checkpointer.verified_checkpoint()


@pytest.mark.parametrize("file", ["model.safetensors", "optimizer.pt"])
def test_a_checkpoint_of_format_1_is_checked_as_far_as_it_can_be_and_never_pruned(tmp_path, file):
    run = stored_run(tmp_path)
    os.truncate(run.checkpointer.verified_checkpoint() / file, 5000)
    with pytest.raises(UsageError, match=f"{file} is not whole. There is no earlier"):
        run.checkpointer.verified_checkpoint()
    save(run, 3, 4, keep_last=1)
    run.checkpointer.save_final(4, write)
    assert names(run.path / "checkpoints") == ["step_2", "step_4"]
    run.begin(None, {}, None)
    assert names(run.path / "checkpoints") == ["step_2_kept_1"]
    assert not list(run.path.glob("final*"))


def test_a_run_of_format_1_is_discarded_but_for_what_the_user_wrote(tmp_path):
    run = stored_run(tmp_path)
    for name in ("final/generation_config.json", "episodes/step_1.jsonl"):
        (run.path / name).write_text('{"mine": 1}')
    shutil.copy(run.path / "episodes/step_2.jsonl", run.path / "episodes/step_100.jsonl")
    run.begin(None, {}, None)
    assert (run.path / "final_kept_1/generation_config.json").read_text() == '{"mine": 1}'
    assert names(run.path / "episodes") == ["step_100_kept_1.jsonl", "step_1_kept_1.jsonl"]
    assert names(run.path / "checkpoints") == []


@pytest.mark.parametrize("size", [4, 17 * 2**20])
def test_an_edited_model_is_neither_replaced_nor_pruned(run, caplog, size):
    save(run, 1)
    run.checkpointer.save_final(1, write)
    for folder in ("final", "checkpoints/step_1"):
        os.utime(run.path / folder / "trainer_state.json", (0, 0))
        os.truncate(run.path / folder / "model.safetensors", size)
    save(run, 2, keep_last=1)
    run.checkpointer.save_final(2, write)
    assert names(run.path / "checkpoints") == ["step_1", "step_2"]
    assert (run.checkpointer.final_step(), (run.path / "final_kept_1/model.safetensors").stat().st_size) == (2, size)
    assert "is kept as" in caplog.text


def test_only_episodes_that_are_as_we_wrote_them_are_dropped_or_replaced(run, caplog):
    episodes = run.path / "episodes"
    for step in (1, 2, 3):
        run.episodes.save(f"step_{step}", [{"reward": step}])
    (episodes / "step_3.jsonl").write_text("edited")
    shutil.copy(episodes / "step_1.jsonl", episodes / "step_100.jsonl")
    run.begin(1, {}, None)
    assert names(episodes) == ["step_1.jsonl", "step_100_kept_1.jsonl", "step_3_kept_1.jsonl"]
    assert "step_100_kept_1.jsonl" in caplog.text

    (episodes / "step_2.jsonl").write_text("mine")
    run.episodes.save("step_2", [{"reward": 2}])
    assert (episodes / "step_2_kept_1.jsonl").read_text() == "mine"
    run.begin(None, {}, None)
    assert names(episodes) == ["step_100_kept_1.jsonl", "step_2_kept_1.jsonl", "step_3_kept_1.jsonl"]


def test_nothing_that_the_user_has_put_there_is_deleted(run):
    save(run, 1, 2, 3, keep_last=9)
    run.checkpointer.save_final(3, write)
    run.episodes.save("step_3", [{}])
    shutil.copytree(run.path / "checkpoints/step_3", run.path / "checkpoints/best")
    (run.path / "checkpoints/liked").symlink_to("step_2")
    for name in ("checkpoints/step_1/scores.txt", "final/README.md", "episodes/mine_7.jsonl"):
        (run.path / name).write_text("mine")

    save(run, 4, keep_last=1)
    run.checkpointer.save_final(4, write)
    assert names(run.path / "checkpoints") == ["best", "liked", "step_1", "step_2", "step_4"]
    assert (run.checkpointer.final_step(), (run.path / "final_kept_1/README.md").read_text()) == (4, "mine")

    run.begin(None, {}, None)
    assert names(run.path / "checkpoints") == ["best", "liked", "step_1_kept_1"]
    assert names(run.path / "episodes") == ["mine_7.jsonl"]


@pytest.mark.parametrize("name", ["metrics.jsonl", "run.json", "final/model.safetensors", "checkpoints/step_5/a.pt"])
def test_a_folder_with_another_programs_files_is_refused(tmp_path, name):
    (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / name).write_text("{}")
    with pytest.raises(UsageError, match="no run's record says that we wrote it"):
        RunFolder(tmp_path)


def test_a_run_whose_folder_has_moved_leaves_its_successor_alone(run):
    run.path.rename(run.path.with_name("moved"))
    other = RunFolder(run.path)
    other.begin(None, {}, None)
    save(other, 7)
    other.checkpointer.save_final(7, write)
    for action in (
        lambda: run.checkpointer.save_final(1, write),
        lambda: save(run, 8),
        lambda: run.add_row({"step": 1}),
    ):
        with pytest.raises(RunError, match="has been moved"):
            action()
    assert (other.checkpointer.final_step(), names(other.path / "checkpoints"), other.saved_rows(9)) == (
        7,
        ["step_7"],
        [],
    )
    assert run.checkpoints() == []


@pytest.mark.parametrize(("umask", "mode"), [(0o022, 0o644), (0o007, 0o660)])
def test_weights_are_as_readable_as_the_umask_says(run, umask, mode):
    before = os.umask(umask)
    try:
        run.checkpointer.save_final(1, write)
    finally:
        os.umask(before)
    assert (run.checkpointer.final / "model.safetensors").stat().st_mode & 0o777 == mode


def test_a_resumed_run_keeps_only_the_failures_that_its_rows_have_counted(run):
    counted = [{"step": 0, "validation": True}, {"step": 1, "source": "a", "draw": 2}]
    redone = [{"step": 1, "source": "a", "draw": 5}, {"step": 2, "validation": True}, {"step": 2, "draw": 6}]
    for failure in counted + redone:
        run.add_failure(failure)
    run.add_row({"step": 0, "val_reward_mean": 1})
    run.begin(2, {}, {"open": [[5, "a"]]})
    assert lines(run.path / "failures.jsonl") == counted


def test_the_link_to_the_best_follows_it_and_replaces_nothing_of_the_users(run):
    save(run, 1, 2, 3, keep_last=9)
    (run.path / "best").symlink_to("checkpoints/step_1")
    for step in (2, 3):
        run.mark_best(Best(step, "val_reward_mean", 0.5))
        assert (run.path / "best").readlink() == Path(f"checkpoints/step_{step}")
    run.begin(None, {}, None)
    assert [name for name in names(run.path) if "best" in name] == ["best_kept_1"]
