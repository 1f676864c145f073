"""The tasks of one file as a comparison needs them. Only the first rollout of each is read from the disk."""

import asyncio
from collections import defaultdict
from collections.abc import Hashable
from weakref import WeakKeyDictionary

from ng_cli.viewer.index import Entry, Index
from ng_core.jsontext import Json
from rollmesh.results.pairing import TaskIdentities, columns_of
from rollmesh.results.slices import Slice, slice_of
from rollmesh.results.task_scores import task_key

# Requests are answered between this many rows.
_SLICE_ROWS = 500
# A column with more values than this is not offered for slicing.
_MOST_VALUES = 100
_MOST_COLUMNS = 200


class TaskList:
    def __init__(self, entries: list[Entry]) -> None:
        """The file's index goes on appending to `entries`."""
        self.entries = entries
        # The scored rollouts of each task.
        self.groups: list[list[Entry]] = []
        self.identities = TaskIdentities()
        self.scored = 0
        self._seen = 0
        self._by_index: dict[Hashable, list[Entry]] = {}
        self._by_content: dict[int, list[Entry]] = {}
        self._values: dict[str, set[Slice]] = defaultdict(set)
        self._sliced: tuple[str, list[Slice | None]] = ("", [])

    async def update(self) -> None:
        while batch := self.entries[self._seen : self._seen + _SLICE_ROWS]:
            self._seen += len(batch)
            for entry in batch:
                if entry.reward is not None:
                    self._group_of(entry).append(entry)
                    self.scored += 1
            await asyncio.sleep(0)

    async def slices(self, column: str) -> list[Slice | None]:
        """Return each task's slice. The last column is remembered, so that only new tasks are read for it again."""
        if self._sliced[0] != column:
            self._sliced = (column, [])
        found = self._sliced[1]
        while batch := self.groups[len(found) : len(found) + _SLICE_ROWS]:
            found += [slice_of(group[0].read(), column) for group in batch]
            await asyncio.sleep(0)
        return found

    def columns(self) -> set[str]:
        """Return those that part the tasks into a few slices."""
        most = min(_MOST_VALUES, len(self.groups) - 1)
        return {name for name, values in self._values.items() if 1 < len(values) <= most}

    def _group_of(self, entry: Entry) -> list[Entry]:
        index = (entry.source, entry.task, entry.prompt_hash)
        # Another system's rows may have no indexes, and then only their content says which task they are.
        if entry.sample is None or index not in self._by_index:
            row = entry.read()
            key = task_key(row)
            if key not in self._by_content:
                self._by_content[key] = []
                self.groups.append(self._by_content[key])
                self.identities.add(row)
                self._note_columns(row)
            self._by_index[index] = self._by_content[key]
        return self._by_index[index]

    def _note_columns(self, row: Json) -> None:
        names = ["source", "agent_ref.name"]
        for name, value in columns_of(row).items():
            names += [f"{name}.{inner}" for inner in value] if isinstance(value, dict) else [name]
        for name in names:
            has_room = name in self._values or len(self._values) < _MOST_COLUMNS
            if has_room and len(self._values[name]) <= _MOST_VALUES and (found := slice_of(row, name)):
                self._values[name].add(found)


_lists: WeakKeyDictionary[Index, TaskList] = WeakKeyDictionary()


async def tasks_of(file: Index) -> TaskList:
    """A file that has been written anew has another list of entries."""
    if file not in _lists or _lists[file].entries is not file.entries:
        _lists[file] = TaskList(file.entries)
    tasks = _lists[file]
    await tasks.update()
    return tasks
