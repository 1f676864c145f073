"""Two runs, task by task. The choice of steps, the pairing and the statistics are those of `ng_compare`."""

from collections import Counter, defaultdict
from operator import attrgetter
from statistics import fmean
from typing import NamedTuple

from ng_cli.viewer.index import Entry, Index
from ng_cli.viewer.queries import Group, Query, histogram, page_of
from ng_cli.viewer.run import Run
from ng_cli.viewer.task_list import TaskList, tasks_of
from ng_core.jsontext import Json
from ng_core.protocol.errors import UsageError
from ng_core.statistics import paired_difference
from rollmesh.results.comparison import shared_slice
from rollmesh.results.held_out import ComparedFile, files_to_compare, refuse_partial
from rollmesh.results.pairing import pair_tasks
from rollmesh.results.rows import at, number
from rollmesh.results.slices import MAX_SLICES, Slice, label_of, value_of


class CompareQuery(Query):
    a: str = "a"
    # By default the second run, or the first again if it is the only one.
    b: str = ""
    # For training runs. B's step is A's unless it is given.
    step: int | None = None
    step_b: int | None = None
    metric: str = "reward"
    by: str = ""
    # The label of the slice whose tasks the table has.
    slice: str = ""


class Pair(NamedTuple):
    """One task's samples in two runs, and their means."""

    left: Group
    right: Group
    task: int
    a: float
    b: float
    change: float
    kind: str
    slice: Slice | None


async def compare(runs: tuple[Run, Run], found: set[int] | None, query: CompareQuery) -> tuple[Json, list[Pair]]:
    """`found` has the identities of the entries that a search has found. It narrows the table, but no figure.

    Runs that can't be compared truly get a `refusal`, and no figure at all.
    """
    reply: Json = {"sides": [{"steps": _validated_steps(run), "step": None, "recorded": None} for run in runs]}
    reply |= {"metrics": [], "columns": [], "refusal": None, "notes": [], "overall": None, "slices": []}
    pairs: list[Pair] = []
    try:
        pairs = await _compare(runs, query, reply)
    except UsageError as error:
        reply["refusal"] = str(error)
    if found is not None:
        pairs = [pair for pair in pairs if not found.isdisjoint(map(id, pair.left + pair.right))]
    if query.slice:
        pairs = [pair for pair in pairs if pair.slice and label_of(value_of(pair.slice)) == query.slice]
    column = query.sort.lstrip("-")
    chosen = sorted((pair for pair in pairs if query.kind in ("", pair.kind)), key=lambda pair: -abs(pair.change))
    paging, rows = page_of(chosen, query, attrgetter(column) if column in ("task", "a", "b", "change") else None)
    changes = {"kinds": Counter(pair.kind for pair in pairs), "histogram": histogram(pair.change for pair in pairs)}
    return reply | paging | changes, rows


async def _compare(runs: tuple[Run, Run], query: CompareQuery, reply: Json) -> list[Pair]:
    """Fill in the reply as far as it can be, so that the page can offer other choices after a refusal."""
    files = files_to_compare(runs[0].path, runs[1].path, _steps(runs, query))
    for side, file in zip(reply["sides"], files, strict=True):
        if file.validation:
            side |= {"step": file.validation["step"], "recorded": _recorded_mean(file)}
    indexes = [_index_of(run, file) for run, file in zip(runs, files, strict=True)]
    a, b = [await tasks_of(index) for index in indexes]
    for file, tasks in zip(files, (a, b), strict=True):
        refuse_partial(file, tasks.scored)
    reply["metrics"] = sorted(indexes[0].fields & indexes[1].fields)
    reply["columns"] = sorted(a.columns() | b.columns())

    pairs, differing = await _pairs(a, b, query)
    if not pairs:
        raise UsageError(f"the runs have no task in common that has '{query.metric}' in both")
    by_slice = defaultdict(list)
    for pair in pairs:
        by_slice[pair.slice].append(pair)
    unsliced = len(by_slice.pop(None, ()))
    if len(by_slice) > MAX_SLICES:
        raise UsageError(f"'{query.by}' has more than {MAX_SLICES} different values")
    reply["overall"] = _difference("", pairs)
    reply["slices"] = [_difference(label_of(value_of(one)), by_slice[one]) for one in sorted(filter(None, by_slice))]
    reply["notes"] = [f"Paired although their {what} differ: {count:,} tasks." for what, count in differing.items()]
    if max(len(a.groups), len(b.groups)) > len(pairs):
        unpaired = f"{len(a.groups) - len(pairs):,} of A's tasks and {len(b.groups) - len(pairs):,} of B's"
        reply["notes"].append(f"Left out for lack of a scored partner: {unpaired}.")
    failed = [_failed(run, file) for run, file in zip(runs, files, strict=True)]
    if any(failed):
        reply["notes"].append(f"Rollouts that failed, and count in no mean: {failed[0]} of A's and {failed[1]} of B's.")
    if query.by and unsliced:
        reply["notes"].append(f"In no slice, for lack of '{query.by}': {unsliced:,} tasks.")
    return pairs


async def _pairs(a: TaskList, b: TaskList, query: CompareQuery) -> tuple[list[Pair], Counter[str]]:
    pairing = pair_tasks(a.identities, b.identities)
    slices = [await tasks.slices(query.by) for tasks in (a, b)] if query.by else None
    pairs = []
    for in_a, in_b in pairing.partners.items():
        left = a.groups[in_a]
        right = b.groups[in_b]
        mean_a = _mean(left, query.metric)
        mean_b = _mean(right, query.metric)
        if mean_a is None or mean_b is None:
            continue
        change = round(mean_b - mean_a, 12)
        kind = "better" if change > 0 else "worse" if change < 0 else "same"
        shared = shared_slice(slices[0][in_a], slices[1][in_b], query.by) if slices else None
        pairs.append(Pair(left, right, left[0].task, mean_a, mean_b, change, kind, shared))
    return pairs, pairing.differing


def _steps(runs: tuple[Run, Run], query: CompareQuery) -> list[int] | None:
    """A run that is compared with itself goes from its first validation to its last."""
    validated = [_validated_steps(run) for run in runs]
    if runs[0] is runs[1] and validated[0]:
        first = validated[0][0] if query.step is None else query.step
        return [first, validated[0][-1] if query.step_b is None else query.step_b]
    if query.step is None or not any(validated):
        return None
    steps = [query.step, query.step if query.step_b is None else query.step_b]
    # A validation's file has only its own step.
    return [int(run.part.partition("_")[2]) if run.part else step for run, step in zip(runs, steps, strict=True)]


def _validated_steps(run: Run) -> list[int]:
    counts = run.curves().get("val_scored", {}) if run.training else {}
    return sorted(int(step) for step, count in counts.items() if count)


def _index_of(run: Run, file: ComparedFile) -> Index:
    if not run.caught_up and file.validation:
        raise UsageError(f"{run.path} is still being read")
    if file.path not in run.files:
        raise UsageError(f"{file.path} has not been read yet")
    if any(entry.split for entry in run.files[file.path].entries) and not file.validation:
        raise UsageError(f"{run.path} holds a training run's rollouts. Compare the run's folder instead")
    return run.files[file.path]


def _failed(run: Run, file: ComparedFile) -> int:
    if file.validation:
        return int(number(file.validation.get("val_failed")) or 0)
    return sum(1 for entry in run.entries() if entry.failure)


def _recorded_mean(file: ComparedFile) -> float | None:
    return number(at(file.validation, "val_reward_mean"))


def _mean(group: list[Entry], metric: str) -> float | None:
    values = [entry.reward if metric == "reward" else entry.numbers.get(metric) for entry in group]
    known = [value for value in values if value is not None]
    return fmean(known) if known else None


def _difference(label: str, pairs: list[Pair]) -> Json:
    paired = paired_difference([pair.a for pair in pairs], [pair.b for pair in pairs])
    return {"label": label, "interval": paired.interval} | paired._asdict()
