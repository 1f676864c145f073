"""The tables of the page: rollouts and tasks. No I/O."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable
from operator import attrgetter
from statistics import fmean, median_low
from typing import Annotated, Any, TypeVar

from pydantic import AfterValidator, BaseModel, Field, FiniteFloat

from ng_cli.viewer import figures
from ng_cli.viewer.conditions import parse_condition
from ng_cli.viewer.index import Entry
from ng_cli.viewer.records import Curves
from ng_core.jsontext import Json
from rollmesh.results.rows import PASS

PAGE_ROWS = 50
FACETS = ("split", "outcome", "agent", "termination", "failure", "part")
COLUMNS = ("task", "reward", "tokens", "calls", "seconds", "agent", "termination")
# Before a numeric field's name, as a column to sort by.
_FIELD = "where."
_BINS = 30
_FACET_VALUES = 2000
_REWARDS_SHOWN = 32

Item = TypeVar("Item")
Group = list[Entry]


def _checked(condition: str) -> str:
    parse_condition(condition)
    return condition


class Query(BaseModel, defer_build=True):
    """The part of the page's URL that chooses rows."""

    run: str = "a"
    q: str = ""
    split: str = ""
    outcome: str = ""
    agent: str = ""
    termination: str = ""
    failure: str = ""
    part: str = ""
    min: FiniteFloat | None = None
    max: FiniteFloat | None = None
    # Each is a numeric field's name, a colon, and a condition on it.
    where: list[Annotated[str, AfterValidator(_checked)]] = Field(default_factory=list)
    # The histogram is of this field, or else of the reward.
    field: str = ""
    # Of tasks: how their samples agree, or how they changed between two runs.
    kind: str = ""
    # A column, with a minus for descending.
    sort: str = ""
    page: Annotated[int, Field(ge=1)] = 1


def select(entries: list[Entry], query: Query, but: str = "") -> list[Entry]:
    for name in FACETS:
        if name != but and (wanted := getattr(query, name)):
            value = attrgetter(name)
            entries = [entry for entry in entries if value(entry) == wanted]
    if but != "reward" and (query.min, query.max) != (None, None):
        low = -math.inf if query.min is None else query.min
        high = math.inf if query.max is None else query.max
        entries = [entry for entry in entries if entry.reward is not None and low <= entry.reward <= high]
    for field, holds in map(parse_condition, query.where):
        if but != _FIELD + field:
            entries = [entry for entry in entries if field in entry.numbers and holds(entry.numbers[field])]
    return entries


def rollouts(entries: list[Entry], query: Query, fields: Iterable[str], recorded: Curves) -> tuple[Json, list[Entry]]:
    """A facet and the histogram leave out their own filter, so that they still show what else there is.

    `fields` has the names of the run's numeric fields, and `recorded` a trainer's metrics.
    """
    chosen = select(entries, query)
    paging, rows = page_of(chosen, query, _sort_key(query.sort.removeprefix("-")))
    if query.field:
        numbers = (entry.numbers for entry in select(entries, query, _FIELD + query.field))
        plotted = [each[query.field] for each in numbers if query.field in each]
    else:
        plotted = _values(select(entries, query, "reward"), "reward")
    whole_steps = _keeps_whole_steps(query)
    note = unsaved_note(select(entries, Query(split=query.split, part=query.part)), recorded) if not query.q else ""
    if note:
        note += " The mean reward is that of all, from its metrics, and the rest is" if whole_steps else " All here is"
        note += " of the saved ones."
    return paging | {
        "scored": len(_values(chosen, "reward")),
        "failed": sum(map(bool, map(attrgetter("failure"), chosen))),
        "rewards": figures.reward_means(chosen, recorded if whole_steps else {}),
        "fields": figures.field_means(chosen, fields),
        "note": note,
        "mean_tokens": _mean(_values(chosen, "tokens")),
        "median_seconds": median_low(seconds) if (seconds := _values(chosen, "seconds")) else None,
        "histogram": histogram(plotted),
        "facets": {name: _facet(select(entries, query, name), name) for name in FACETS},
    }, rows


def unsaved_note(entries: list[Entry], recorded: Curves) -> str:
    if not (missing := figures.unsaved(entries, recorded)):
        return ""
    saved = len(_values(entries, "reward"))
    return f"The run saved only {saved:,} of these {saved + missing:,} scored rollouts."


def _keeps_whole_steps(query: Query) -> bool:
    by_facet = any(getattr(query, name) for name in FACETS if name not in ("split", "part"))
    return not (by_facet or query.q or query.where) and query.min is None and query.max is None


def _sort_key(column: str) -> Callable[[Entry], Any] | None:
    if column.startswith(_FIELD):
        return lambda entry: entry.numbers.get(column.removeprefix(_FIELD))
    return attrgetter(column) if column in COLUMNS else None


def histogram(values: Iterable[float]) -> list[Json]:
    """Each bar has the least and the greatest value in it, which as a filter give exactly its rollouts."""
    counts = sorted(Counter(values).items())
    width = (counts[-1][0] - counts[0][0]) / _BINS if len(counts) > _BINS else 0
    bars: dict[float, Json] = {}
    for value, count in counts:
        x = counts[0][0] + (min((value - counts[0][0]) // width, _BINS - 1) + 0.5) * width if width else value
        bar = bars.setdefault(x, {"x": x, "width": width, "min": value, "count": 0})
        bar.update(max=value, count=bar["count"] + count)
    return list(bars.values())


def groups(entries: Iterable[Entry]) -> dict[Hashable, Group]:
    grouped: dict[Hashable, Group] = defaultdict(list)
    for entry in entries:
        grouped[entry.part, entry.source, entry.task].append(entry)
    return grouped


def tasks(entries: list[Entry], matching: list[Entry], query: Query) -> tuple[Json, list[Group]]:
    """The tasks that have a matching rollout, each with all of its samples."""
    wanted = groups(matching) if len(matching) < len(entries) else None
    found = [group for key, group in groups(entries).items() if wanted is None or key in wanted]
    found.sort(key=lambda group: 0 if group[0].part else group[0].task)  # A training run's stay in order of steps.
    kinds = [_agreement(_values(group, "reward")) for group in found]
    keys: dict[str, Callable[[Group], Any]] = {"task": lambda group: group[0].task, "mean": _mean_reward}
    chosen = [group for group, kind in zip(found, kinds, strict=True) if query.kind in ("", kind)]
    paging, rows = page_of(chosen, query, keys.get(query.sort.lstrip("-")))
    return paging | {"kinds": Counter(kinds)}, rows


def describe(group: Group) -> Json:
    first = group[0]
    rewards = [entry.reward for entry in in_order(group)[:_REWARDS_SHOWN]]
    named = {"group": first.group, "part": first.part, "task": first.task}
    return named | {"samples": len(group), "mean": _mean_reward(group), "rewards": rewards}


def in_order(group: Group) -> Group:
    return sorted(group, key=lambda entry: entry.sample or 0)


def page_of(items: list[Item], query: Query, key: Callable[[Item], Any] | None) -> tuple[Json, list[Item]]:
    if key:
        known = sorted((item for item in items if key(item) is not None), key=key, reverse=query.sort[0] == "-")
        items = known + [item for item in items if key(item) is None]
    pages = max(1, math.ceil(len(items) / PAGE_ROWS))
    start = (min(query.page, pages) - 1) * PAGE_ROWS
    paging = {"total": len(items), "page": min(query.page, pages), "pages": pages, "start": start}
    return paging, items[start : start + PAGE_ROWS]


def _facet(entries: list[Entry], name: str) -> list[tuple[str, int]]:
    counts = Counter(filter(None, map(attrgetter(name), entries)))
    return list(counts.items())[-_FACET_VALUES:] if name == "part" else counts.most_common(_FACET_VALUES)


def _agreement(rewards: list[float]) -> str:
    if not rewards:
        return "no score"
    return "mixed" if min(rewards) != max(rewards) else "all pass" if rewards[0] >= PASS else "none pass"


def _values(entries: list[Entry], name: str) -> list[float]:
    return [value for value in map(attrgetter(name), entries) if value is not None]


def _mean(values: list[float]) -> float | None:
    return fmean(values) if values else None


def _mean_reward(group: Group) -> float | None:
    return _mean(_values(group, "reward"))
