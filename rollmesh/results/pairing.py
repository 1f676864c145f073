"""Which task of one run is which task of another, by what the tasks say. No I/O."""

import hashlib
import json
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import takewhile
from typing import NamedTuple

from ng_core.datasets.tasks import PROMPT_COLUMNS
from ng_core.jsontext import Json
from ng_core.protocol.responses import text_of
from ng_core.protocol.rows import OUTPUT_FIELDS, VERDICT_FIELDS
from rollmesh.results.rows import at

_PARAMS = "responses_create_params"
_NO_COLUMNS = OUTPUT_FIELDS | {_PARAMS, "agent_ref", "source", "episode", "advantage", "turn_rewards", "turn_discount"}
# In place of a digest, where a task has nothing of that kind to be known by.
_UNKNOWN = 0


class TaskIdentities:
    """The digests of each task of a run, in the order in which they were added."""

    def __init__(self) -> None:
        # These two only tell identical tasks apart: the source and the agent, and the place in the dataset.
        self.origin = array("q")
        self.index = array("q")
        self.whole = array("q")
        self.without_system_prompt = array("q")
        self.question = array("q")
        self.columns = array("q")

    def add(self, row: Json) -> None:
        columns = columns_of(row)
        question = question_of(row)
        prompt = [at(row, _PARAMS, "instructions"), _messages_of(row)]
        self.origin.append(digest([row.get("source"), at(row, "agent_ref", "name")]))
        self.index.append(digest(index_of(row)))
        self.whole.append(digest([prompt, columns]))
        self.without_system_prompt.append(digest([question, columns]))
        self.question.append(digest(question) if question else _UNKNOWN)
        self.columns.append(digest(columns) if _hold_the_question(columns, question) else _UNKNOWN)


class Pairing(NamedTuple):
    # For each task of A that has a partner, the partner's position in B.
    partners: dict[int, int]
    # How many pairs are alike only in part, by what differs.
    differing: Counter[str]


def pair_tasks(a: TaskIdentities, b: TaskIdentities) -> Pairing:
    """Pair the tasks that are the same, and then those that are alike in a way that no other task is."""
    partners: dict[int, int] = {}
    for keys_a, keys_b in zip(_exact_keys(a), _exact_keys(b), strict=True):
        partners |= _pairs_of_equal_keys(keys_a, keys_b, partners)
    differing: Counter[str] = Counter()
    for what_differs, keys_a, keys_b in (
        ("system prompts", a.without_system_prompt, b.without_system_prompt),
        ("columns", a.question, b.question),
        ("prompts", a.columns, b.columns),
    ):
        if found := _pairs_of_equal_keys(_only_unique(keys_a), _only_unique(keys_b), partners):
            partners |= found
            differing[what_differs] = len(found)
    return Pairing(partners, differing)


def index_of(row: Json) -> object:
    """A trip through a data frame can turn 3 into 3.0."""
    index = row.get("_ng_task_index")
    return int(index) if isinstance(index, float) and index.is_integer() else index


def columns_of(row: Json) -> Json:
    """Return the task's own columns. Where a row does not list its verifier's fields, they follow the response."""
    listed = row.get(VERDICT_FIELDS)
    names = list(row)
    outputs = _NO_COLUMNS
    if isinstance(listed, list):
        outputs = outputs | set(map(str, listed))
    elif names != sorted(names):  # Once a tool has sorted the keys, their order says nothing.
        names = list(takewhile(lambda name: name != "response", names))
    return {
        name: row[name]
        for name in names
        if row[name] is not None and not name.startswith("_ng_") and name.removeprefix("input_") not in outputs
    }


def question_of(row: Json) -> list[Json]:
    """Return the prompt without its system messages."""
    return [item for item in _messages_of(row) if at(item, "role") not in ("system", "developer")]


def digest(value: object) -> int:
    text = json.dumps(value, sort_keys=True)
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), signed=True)


def _messages_of(row: Json) -> list[Json]:
    given = at(row, _PARAMS, "input")
    if isinstance(given, list):
        return given
    return [{"role": "user", "content": given}] if given else []


def _hold_the_question(columns: Json, question: list[Json]) -> bool:
    """An id or an answer alone does not say what a task is: another dataset may have the same one."""
    if any(columns.get(name) for name in PROMPT_COLUMNS):
        return True
    asked = "\n".join(text_of(at(item, "content")) for item in question)
    return any(isinstance(text, str) and len(text.split()) > 3 and text in asked for text in columns.values())


def _exact_keys(tasks: TaskIdentities) -> Iterator[Sequence[int]]:
    """Among identical tasks, those from the same place are paired first."""
    for tie_breakers in ((tasks.origin, tasks.index), (tasks.origin,), (tasks.index,), ()):
        yield array("q", map(hash, zip(tasks.whole, *tie_breakers, strict=True)))


def _only_unique(keys: Sequence[int]) -> Sequence[int]:
    counts = Counter(keys)
    return array("q", (key if counts[key] == 1 else _UNKNOWN for key in keys))


def _pairs_of_equal_keys(keys_a: Sequence[int], keys_b: Sequence[int], earlier: dict[int, int]) -> dict[int, int]:
    """Pair equal keys, among the tasks that have no partner yet."""
    waiting: dict[int, list[int]] = defaultdict(list)
    for position, key in _unpaired(keys_b, set(earlier.values())):
        waiting[key].append(position)
    return {position: waiting[key].pop() for position, key in _unpaired(keys_a, set(earlier)) if waiting.get(key)}


def _unpaired(keys: Sequence[int], paired: set[int]) -> Iterator[tuple[int, int]]:
    return ((position, key) for position, key in enumerate(keys) if key != _UNKNOWN and position not in paired)
