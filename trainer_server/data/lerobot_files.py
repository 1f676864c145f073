"""The episodes of a LeRobot data set, of version 2 or 3, whose pictures are inside its Parquet files."""

import io
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy
import pyarrow
import pyarrow.parquet
from PIL import Image

from ng_core.jsontext import Json, loads
from ng_core.protocol.arrays import Array
from ng_core.protocol.errors import UsageError, did_you_mean

_INDEXES = ["episode_index", "frame_index", "task_index"]


class _Pictures:
    """They stay as compressed as in their file, until one is asked for."""

    def __init__(self, column: pyarrow.ChunkedArray, where: str) -> None:
        self._column = column
        self._where = where

    def __len__(self) -> int:
        return len(self._column)

    def __getitem__(self, step: int) -> Array:
        stored = self._column[step]["bytes"].as_py()
        try:
            return numpy.asarray(Image.open(io.BytesIO(stored or b"")).convert("RGB"))
        except OSError:
            cause = "is damaged" if stored else "is not inside that file"
            raise UsageError(f"warm_start.demonstrations: picture {step} of {self._where} {cause}") from None


def read_lerobot(folder: Path, cameras: list[str], has_state: bool, renamed: dict[str, str]) -> Iterator[Json]:
    columns = {camera: f"observation.images.{camera}" for camera in cameras} | {"action": "action"}
    if has_state:
        columns["state"] = "observation.state"
    if unused := renamed.keys() - columns.keys():
        raise UsageError(f"warm_start.columns: the policy takes no '{min(unused)}'{did_you_mean(min(unused), columns)}")
    columns |= renamed
    info = _info_of(folder)
    _require_columns(info["features"], columns)
    tasks = _tasks_of(folder)
    files = sorted(folder.glob("data/*/*.parquet"))
    frames = sum(pyarrow.parquet.read_metadata(file).num_rows for file in files)
    if frames != (total := info.get("total_frames", frames)):
        problem = f"{folder} has {frames} frames, but total_frames in its meta/info.json is {total}"
        raise UsageError(f"warm_start.demonstrations: {problem}. Download the rest, or correct that number")
    for file in files:
        table = pyarrow.parquet.read_table(file, columns=[*{*columns.values()}, *_INDEXES])
        starts = numpy.flatnonzero(numpy.diff(table["episode_index"].to_numpy(), prepend=-1)).tolist()
        for start, stop in zip(starts, [*starts[1:], len(table)], strict=True):
            rows = table.slice(start, stop - start)
            if (numpy.diff(rows["frame_index"].to_numpy()) != 1).any():
                raise ValueError(f"its frames in {file} are not in their order")
            if len(own_tasks := rows["task_index"].unique()) != 1:
                raise ValueError(f"it has {len(own_tasks)} tasks in {file}, and must have one")
            numbers = {name: rows[columns[name]].to_pylist() for name in columns.keys() - cameras}
            where = f"episode {rows['episode_index'][0].as_py()} in {file}"
            images = {camera: _Pictures(rows[columns[camera]], f"{columns[camera]} of {where}") for camera in cameras}
            yield {"instruction": tasks[own_tasks[0].as_py()], "images": images, **numbers}


def _info_of(folder: Path) -> Any:
    if not (info := folder / "meta/info.json").is_file():
        raise UsageError(f"warm_start.demonstrations: {folder} has no meta/info.json, so it is no LeRobot data set")
    return loads(info.read_text(encoding="utf-8-sig"))


def _require_columns(features: Json, columns: dict[str, str]) -> None:
    for name, column in columns.items():
        if column not in features:
            problem = f"the data set has no '{column}'; it has {', '.join(features)}"
            raise UsageError(f"warm_start.columns.{name}: {problem}")
        if features[column]["dtype"] == "video":
            fix = "Yield its episodes from a function, which can decode them with LeRobot"
            raise UsageError(f"warm_start.demonstrations: '{column}' is kept in videos, which are not read. {fix}")


def _tasks_of(folder: Path) -> dict[int, str]:
    if (lines := folder / "meta/tasks.jsonl").exists():
        rows = [loads(line) for line in lines.read_text(encoding="utf-8-sig").split("\n") if line.strip()]
    else:
        rows = pyarrow.parquet.read_table(folder / "meta/tasks.parquet").to_pylist()
    # In version 3 the text is a pandas index, which may have no name.
    return {row["task_index"]: row.get("task", row.get("__index_level_0__")) for row in rows}
