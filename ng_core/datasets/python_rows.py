"""Rows that Python code gives, as JSON text and as a file of tasks."""

import contextlib
import hashlib
import json
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any

from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from ng_core.pictures import is_picture, part_of
from ng_core.protocol.errors import UsageError


class TaskFile:
    """It is named for its contents, so it can't take the place of another run's tasks."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        # Set once rows have been written. Without any, there is no file.
        self.path: Path | None = None

    @contextlib.contextmanager
    def writing(self) -> Iterator[IO[bytes]]:
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=self._folder, prefix=".tasks_") as scratch:
                draft = Path(scratch, "draft")
                with draft.open("w+b") as file:
                    yield file
                    if not file.tell():
                        return
                    file.seek(0)
                    digest = hashlib.file_digest(file, "sha256").hexdigest()[:16]
                self.path = draft.replace(self._folder.absolute() / f"tasks_{digest}.jsonl")
        except OSError as error:
            raise UsageError(f"can't save the tasks in {self._folder}: {error}") from None


def row_as_json(task: object, name: str) -> str:
    if not isinstance(task, Mapping | BaseModel):
        raise UsageError(f'{name} must be a dict such as {{"prompt": ...}}, but is a {type(task).__name__}')
    try:
        return json.dumps(task, default=_json_value)
    except (TypeError, ValueError, RecursionError) as error:
        raise UsageError(f"{name} can't be written as JSON: {error}") from None


def _json_value(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    if is_picture(value):
        return part_of(value)
    if isinstance(value, BaseModel):
        _refuse_excluded_fields(value)
    if getattr(getattr(value, "dtype", None), "kind", None) == "M":  # NumPy's `tolist` gives nanoseconds as a number.
        return value.astype(str).tolist()
    # Arrays and tensors have `tolist`.
    return value.tolist() if hasattr(value, "tolist") else to_jsonable_python(value)


def _refuse_excluded_fields(value: object) -> None:
    """The environment would get such a field's default in place of its value."""
    if isinstance(value, BaseModel):
        for name, field in type(value).model_fields.items():
            if field.exclude:
                raise ValueError(f"{type(value).__name__}.{name} has exclude=True, so give the row as a dict")
            _refuse_excluded_fields(getattr(value, name))
    elif isinstance(value, list | tuple | dict):
        for member in value.values() if isinstance(value, dict) else value:
            _refuse_excluded_fields(member)
