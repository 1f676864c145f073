"""Tasks that a caller holds in memory, as the dataset reader would give them."""

import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from ng_core.datasets.columns import MissingColumn
from ng_core.datasets.json_rows import with_plain_constants
from ng_core.datasets.options import DatasetOptions
from ng_core.datasets.python_rows import TaskFile, row_as_json
from ng_core.datasets.tasks import PARAMS, normalise
from ng_core.jsontext import Json
from ng_core.protocol.errors import UsageError

Task = Mapping[str, Any] | BaseModel
# Rows, a pandas DataFrame, or a name that the dataset reader takes.
TasksArgument = Iterable[Task] | str | os.PathLike[str]


def dataset_name(tasks: TasksArgument, folder: Path) -> str:
    """Rows are saved in the run's folder, so that the run can be resumed and scored again like any other."""
    if isinstance(tasks, str | os.PathLike):
        return os.fspath(tasks)
    saved = TaskFile(folder)
    with saved.writing() as file:
        for index, task in enumerate(_rows_in(tasks)):
            file.write(row_as_json(task, f"tasks[{index}]").encode() + b"\n")
    if saved.path is None:
        raise UsageError("tasks has no rows; a generator gives its rows only once")
    return str(saved.path)


def row_of(task: Task, options: DatasetOptions, max_nesting: int) -> Json:
    """Return one task with its request. It may lack a prompt, because no model is going to read that."""
    row: Json = with_plain_constants(row_as_json(task, "task"))
    try:
        try:
            return normalise(row, options, max_nesting, Path())
        except MissingColumn:
            return normalise(row | {PARAMS: {"input": []}}, options, max_nesting, Path())
    except ValueError as error:
        raise UsageError(f"task: {error}") from None


def _rows_in(tasks: Any) -> Iterator[Task]:
    # Nobody can have a DataFrame without having imported pandas.
    pandas = sys.modules.get("pandas")
    if pandas and isinstance(tasks, pandas.DataFrame):
        with_nulls = tasks.astype(object).where(tasks.notna(), None)
        tasks = with_nulls.to_dict("records")
    if isinstance(tasks, Mapping | BaseModel) or not (isinstance(tasks, Iterable) or hasattr(tasks, "__getitem__")):
        raise UsageError(f"tasks must be a list of rows or a dataset's name, but is a {type(tasks).__name__}")
    yield from tasks
