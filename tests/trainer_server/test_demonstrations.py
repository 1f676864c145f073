"""Reading demonstrations, and that each family can imitate them."""

import io
import json

import numpy
import pyarrow
import pyarrow.parquet
import pytest
import torch
from PIL import Image

from ng_core.modeling.vla.loading import load_policy
from ng_core.protocol.errors import UsageError
from ng_core.protocol.weights import WeightsReport
from tests.support.vla import FAMILIES, blueprint_of, report_of
from trainer_server.config import TrainerConfig
from trainer_server.data.demonstrations import Demonstrations
from trainer_server.learner import TorchLearner
from trainer_server.policy_config import WarmStart

pytestmark = pytest.mark.robots
POLICY = WeightsReport(model_name="", version=0, blueprint=blueprint_of("pi0", horizon=2, state_size=3).model_dump())
FUNCTION = """
    import numpy

    def episodes(**changes):
        for text, steps in (("left", 3), ("right", 1)):
            count = numpy.arange(steps)
            pictures = numpy.ones((steps, 8, 8, 3), "uint8") * count[:, None, None, None].astype("uint8")
            numbers = count[:, None] * numpy.ones(3) / 4
            images = {"front": pictures, "wrist": pictures}
            yield {"instruction": text, "images": images, "state": numbers, "action": numbers + 0.25} | changes
            pictures[:] = 99
"""


def assert_holds_the_two_episodes(demonstrations):
    [batch] = demonstrations.mini_batches(1)
    table = batch.table
    found = zip(
        table["instruction"],
        table["image.front"][:, 0, 0, 0],
        table["policy_state"][:, 0],
        table["demonstrated"][:, :, 0].tolist(),
        table["steps"],
        strict=True,
    )
    assert sorted(found) == [
        ("left", 0, 0, [0.25, 0.5], 3),
        ("left", 1, 0.25, [0.5, 0.75], 2),
        ("left", 2, 0.5, [0.75, 0.75], 1),
        ("right", 0, 0, [0.25, 0.25], 1),
    ]


def read(name, policy=POLICY, **fields):
    return Demonstrations(WarmStart(demonstrations=str(name), batch_size=4, **fields), policy, seed=0)


def test_each_observation_gets_the_actions_that_follow_it(project):
    project.write("shown.py", FUNCTION)
    assert_holds_the_two_episodes(read("shown.py:episodes"))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"state": [[0, 1]] * 3}, r"episode 0: its state has the shape \[3, 2\], and the policy needs \[3, 3\]"),
        ({"action": [[0, 1, float("nan")]] * 3}, "its action holds numbers that are not finite"),
        ({"images": {}}, "3 actions, and 0 pictures from the camera 'front'"),
        ({"images": {"front": numpy.zeros((3, 8, 8, 3))}}, "are float64 of"),
        ({"instruction": None}, "its instruction is no text"),
    ],
)
def test_an_episode_that_does_not_fit_is_refused(project, changes, message):
    project.write("shown.py", FUNCTION)
    with pytest.raises(UsageError, match=message):
        read("shown.py:episodes", kwargs=changes)


def test_a_lerobot_data_set_of_version_2_is_read_by_its_columns(tmp_path):
    (tmp_path / "data/chunk-000").mkdir(parents=True)
    (tmp_path / "meta").mkdir()
    for episode, steps in enumerate((3, 1)):
        rows = []
        for step in range(steps):
            Image.new("RGB", (8, 8), (step,) * 3).save(file := io.BytesIO(), "PNG")
            row = {"image": {"bytes": file.getvalue(), "path": ""}, "state": [step / 4] * 3}
            row |= {"actions": [step / 4 + 0.25] * 3, "episode_index": episode, "frame_index": step}
            rows.append(row | {"task_index": 1 - episode})
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / f"data/chunk-000/{episode}.parquet")
    tasks = [{"task_index": 0, "task": "right"}, {"task_index": 1, "task": "left"}]
    (tmp_path / "meta/tasks.jsonl").write_text("\n".join(map(json.dumps, tasks)))
    kinds = {"image": "image", "film": "video", "state": "float32", "actions": "float32"}
    info = {"features": {name: {"dtype": kind} for name, kind in kinds.items()}, "total_frames": 4}
    (tmp_path / "meta/info.json").write_text(json.dumps(info))
    columns = {"front": "image", "wrist": "image", "state": "state", "action": "actions"}
    assert_holds_the_two_episodes(read(tmp_path, columns=columns))
    with pytest.raises(UsageError, match=r"front: the data set has no 'observation.images.front'; it has image"):
        read(tmp_path)
    with pytest.raises(UsageError, match="'film' is kept in videos"):
        read(tmp_path, columns=columns | {"wrist": "film"})
    with pytest.raises(UsageError, match="no LeRobot data set"):
        read(tmp_path / "data")
    rows[0]["image"]["bytes"] = rows[0]["image"]["bytes"][:45]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([rows[0]]), tmp_path / "data/chunk-000/1.parquet")
    with pytest.raises(UsageError, match=r"picture 0 of image of episode 1 in .*1\.parquet is damaged"):
        read(tmp_path, columns=columns)
    (tmp_path / "data/chunk-000/1.parquet").unlink()
    with pytest.raises(UsageError, match="has 3 frames, but total_frames"):
        read(tmp_path, columns=columns)


def test_a_data_set_that_lerobot_has_written_is_read(tmp_path):
    datasets = pytest.importorskip("lerobot.datasets.lerobot_dataset", reason="it runs in LeRobot's interpreter")
    picture = {"dtype": "image", "shape": (8, 8, 3), "names": ["height", "width", "channel"]}
    numbers = {"dtype": "float32", "shape": (3,), "names": None}
    features = {f"observation.images.{name}": picture for name in ("front", "wrist")}
    features |= {"observation.state": numbers, "action": numbers}
    data = datasets.LeRobotDataset.create("a/b", 10, features, root=tmp_path / "set", use_videos=False)
    for text, steps in (("left", 3), ("right", 1)):
        for step in range(steps):
            frame = {name: numpy.full((8, 8, 3), step, "uint8") for name in features if "images" in name}
            state = numpy.full(3, step / 4, "float32")
            data.add_frame(frame | {"observation.state": state, "action": state + 0.25, "task": text})
        data.save_episode()
    data.finalize()
    assert_holds_the_two_episodes(read(tmp_path / "set"))


@pytest.mark.parametrize("family", FAMILIES)
def test_imitation_lowers_its_loss(project, vla_checkpoint, family):
    project.write("shown.py", FUNCTION)
    policy = report_of(load_policy(blueprint_of(family, model_name=vla_checkpoint(family)), torch.float32))
    demonstrations = read("shown.py:episodes", policy)
    learner = TorchLearner(TrainerConfig(model_server="m", sources={}, embodied={}, vla={}, device="cpu"), policy, None)
    first, _, last = (learner.update(demonstrations.mini_batches(8), 2e-3, 0)["loss"] for _ in range(3))
    assert last < 0.9 * first


@pytest.mark.skipif("openvla" not in FAMILIES, reason="this is LeRobot's interpreter")
def test_actions_that_tokens_cannot_stand_for_are_refused_until_the_statistics_fit(project):
    def imitate(**fields):
        policy = report_of(load_policy(blueprint_of("openvla_oft", new_model={}, **fields), torch.float32))
        config = TrainerConfig(model_server="m", sources={}, embodied={}, vla={}, device="cpu")
        learner = TorchLearner(config, policy, None)
        learner.update(read("far.py:episodes", policy).mini_batches(1), 1e-3, 0)
        return learner

    project.write("far.py", FUNCTION.replace("numbers + 0.25", "numbers + [0, 2, 0]"))
    with pytest.raises(UsageError, match="in 100% of the actions, number 2 is beyond"):
        imitate()
    imitate(statistics={"actions_q01": [0, 2, 0], "actions_q99": [1, 3, 1]}).finish(project.folder / "final")
    final = load_policy(blueprint_of("openvla_oft", model_name="final"), torch.float32)
    assert final.unnormalized(torch.zeros(3)).tolist() == [0.5, 2.5, 0.5]
    with pytest.raises(UsageError, match="chunk_size: the model was trained with 2"):
        load_policy(blueprint_of("openvla_oft", model_name="final", chunk_size=3), torch.float32)
