"""A folder of Terminal-Bench or Harbor tasks, as rows."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

import yaml

from ng_core.datasets.records import Record, too_long
from ng_core.digests import path_digest
from ng_core.fingerprint import DIGEST, WatchedPath
from ng_core.jsontext import Json

# Harbor's instructions may begin with comments that mark them as benchmark data.
_CANARY = re.compile(r"\A(\s*(<!--|#).*canary.*\n)+\s*", re.IGNORECASE)

_TASK = "the task in "


def read_task_folders(folder: Path, max_bytes: int) -> Iterator[Record]:
    tasks = [folder] if is_task(folder) else sorted(filter(is_task, folder.iterdir()))
    for number, task in enumerate(tasks, 1):
        file = task / ("instruction.md" if (task / "task.toml").exists() else "task.yaml")
        try:
            if file.stat().st_size > max_bytes:
                raise too_long(max_bytes)
            text = file.read_text("utf-8-sig")
            found = yaml.safe_load(text) if file.suffix == ".yaml" else {"instruction": _CANARY.sub("", text)}
            if not (isinstance(found, dict) and "instruction" in found):
                raise ValueError("it has no instruction")
        except (OSError, ValueError, RecursionError, yaml.YAMLError) as error:
            yield number, ValueError(f"{task.name}/{file.name}: {getattr(error, 'strerror', None) or error}")
        else:
            yield (
                number,
                {"task_name": task.resolve().name, "prompt": found["instruction"], "task_path": str(task.resolve())},
            )


def has_tasks(folder: Path) -> bool:
    return is_task(folder) or any(map(is_task, folder.iterdir()))


def is_task(folder: Path) -> bool:
    return (folder / "task.yaml").exists() or (folder / "task.toml").exists()


def task_digest(row: Json) -> Json:
    """For a fingerprint. A row has only the instruction, and the tests and the image decide its reward."""
    path = row.get("task_path")
    if isinstance(path, str) and os.path.isdir(path) and is_task(Path(path)):
        return {f"{_TASK}{path}{DIGEST}": path_digest(Path(path))}
    return {}


def task_paths(experiment: Json) -> dict[str, WatchedPath]:
    """The entries that `task_digest` has put into a fingerprint, if their folders are on this machine."""
    paths = {name: name.partition(_TASK)[2].removesuffix(DIGEST) for name in experiment if name.endswith(DIGEST)}
    return {
        name: WatchedPath(path=path, digest=experiment[name]) for name, path in paths.items() if os.path.isdir(path)
    }
