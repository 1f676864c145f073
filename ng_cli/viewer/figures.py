"""Means with their errors. A trainer may save only some rollouts, so a step's mean comes from its metrics. No I/O."""

from collections import Counter, defaultdict
from collections.abc import Iterable

from ng_cli.viewer.index import Entry
from ng_cli.viewer.records import Curves
from ng_core.jsontext import Json
from ng_core.rewards import mean_range
from ng_core.statistics import ClusteredMean, clustered_mean

_FIELDS_SHOWN = 200
_NOISE = 1e-14
_METRIC_PREFIXES = {"step": "", "validation": "val_"}


def reward_means(entries: list[Entry], recorded: Curves) -> list[Json]:
    """Return a mean for each split, because training and held-out tasks are never pooled.

    `recorded` has the trainer's metrics, if these are all the rollouts that it has saved of their steps.
    """
    means = []
    for split, own in sorted(_by_split(entries).items()):
        scored = [entry for entry in own if entry.reward is not None]
        if not scored:
            continue
        failed = sum(1 for entry in own if entry.failure)
        if unsaved(scored, recorded):
            means.append({"split": split, "range": None} | _recorded_mean(scored, recorded))
            continue
        rewards = [entry.reward for entry in scored if entry.reward is not None]
        mean = _task_mean(zip(scored, rewards, strict=True))
        bounds = mean_range(sum(rewards), len(rewards), min(rewards), max(rewards), failed) if failed else None
        means.append({"split": split, "mean": mean.mean, "stderr": mean.stderr, "range": bounds})
    return means


def field_means(entries: list[Entry], names: Iterable[str]) -> list[Json]:
    """A field has no mean if none of these rollouts has it, or if both training and held-out ones do."""
    fields = []
    for name in sorted(names, key=lambda name: (not name.startswith("rewards/"), name))[:_FIELDS_SHOWN]:
        having = [entry for entry in entries if name in entry.numbers]
        field: Json = {"name": name, "count": len(having), "mean": None, "stderr": None}
        if len(_by_split(having)) == 1:
            mean = _task_mean((entry, entry.numbers[name]) for entry in having)
            field |= {"mean": _without_noise(mean.mean), "stderr": mean.stderr and _without_noise(mean.stderr)}
        fields.append(field)
    return fields


def unsaved(entries: list[Entry], recorded: Curves) -> int:
    """Count the scored rollouts of these entries' steps that the trainer has not saved."""
    if not recorded:
        return 0
    saved = Counter(entry.part for entry in entries if entry.reward is not None)
    return sum(max(0, int(_recorded(recorded, part, "scored") or 0) - count) for part, count in saved.items())


def _without_noise(value: float) -> float:
    """Advantages add up to 0, which rounding would show as 3e-17."""
    return value if abs(value) > _NOISE else 0.0


def _recorded_mean(scored: list[Entry], recorded: Curves) -> Json:
    parts = {entry.part for entry in scored}
    counts = {part: _recorded(recorded, part, "scored") or 0 for part in parts}
    means = {part: mean for part in parts if (mean := _recorded(recorded, part, "reward_mean")) is not None}
    count = sum(counts[part] for part in means)
    return {
        "mean": sum(counts[part] * mean for part, mean in means.items()) / count if count else None,
        "stderr": _recorded(recorded, scored[0].part, "reward_stderr") if len(parts) == 1 else None,
    }


def _recorded(recorded: Curves, part: str, name: str) -> float | None:
    kind, _, step = part.partition("_")
    return recorded.get(_METRIC_PREFIXES[kind] + name, {}).get(int(step)) if part else None


def _by_split(entries: list[Entry]) -> dict[str, list[Entry]]:
    splits = defaultdict(list)
    for entry in entries:
        splits[entry.split].append(entry)
    return splits


def _task_mean(values: Iterable[tuple[Entry, float]]) -> ClusteredMean:
    by_task = defaultdict(list)
    for entry, value in values:
        by_task[entry.source, entry.task].append(value)
    return clustered_mean(by_task.values())
