"""Two runs, task by task: the paired difference in all and for each slice, and what was left out of it."""

from array import array
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from ng_core.config.settings import Settings
from ng_core.jsontext import Json
from ng_core.protocol.errors import UsageError, did_you_mean
from ng_core.statistics import PairedDifference, paired_difference
from rollmesh.results.held_out import ComparedFile, files_to_compare
from rollmesh.results.pairing import pair_tasks
from rollmesh.results.slices import Slice, label_of, value_of
from rollmesh.results.task_scores import TaskScores


@dataclass(frozen=True)
class Comparison:
    a: ComparedFile
    b: ComparedFile
    # Each slice's value with its difference. The first is for all tasks, and has None.
    groups: list[tuple[object, PairedDifference]]
    # What was left out or paired loosely, in sentences.
    notes: list[str]

    def to_json(self) -> list[Json]:
        return [
            {"group": group, "tasks": paired.tasks, "difference": paired.difference, "stderr": paired.stderr}
            for group, paired in self.groups
        ]


def compare_runs(path_a: Path, path_b: Path, settings: Settings) -> Comparison:
    metric = settings.compare.metric
    by = settings.by
    a, b = (TaskScores(file, metric, by, settings) for file in files_to_compare(path_a, path_b, settings.compare.step))
    pairing = pair_tasks(a.identities, b.identities)
    if not pairing.partners:
        raise UsageError(f"{a.file.path} and {b.file.path} have no task in common: their prompts and columns differ")

    means: dict[Slice | None, tuple[array[float], array[float]]] = defaultdict(lambda: (array("d"), array("d")))
    unsliced = 0
    for task_a, task_b in pairing.partners.items():
        mean_a = a.mean(task_a)
        mean_b = b.mean(task_b)
        if mean_a is None or mean_b is None:
            continue
        found = shared_slice(a.slices[task_a], b.slices[task_b], by)
        unsliced += found is None
        for group in {None, found}:
            means[group][0].append(mean_a)
            means[group][1].append(mean_b)
    if not means:
        raise UsageError(f"no task has the metric '{metric}' in both runs")
    slices = sorted(filter(None, means))
    if by and not slices:
        raise UsageError(f"no compared task has the column '{by}'{did_you_mean(by, a.column_names | b.column_names)}")

    overall = paired_difference(*means[None])
    groups = [(None, overall), *((value_of(found), paired_difference(*means[found])) for found in slices)]
    notes = [*_left_out("A", a, overall.tasks, metric), *_left_out("B", b, overall.tasks, metric)]
    notes += [f"Paired although their {what} differ: {_count(n, 'task')}." for what, n in pairing.differing.items()]
    if by and unsliced:
        notes.append(f"In no slice, for lack of '{by}': {_count(unsliced, 'task')}.")
    return Comparison(a.file, b.file, groups, notes)


def shared_slice(in_a: Slice | None, in_b: Slice | None, by: str | None) -> Slice | None:
    """The column may have been added to the dataset between the runs, or be text in a CSV file and a number in JSON."""
    if in_a and in_b and in_a[0] != in_b[0] and label_of(value_of(in_a)) == label_of(value_of(in_b)):
        return in_b if in_a[0] == "text" else in_a
    if in_a and in_b and in_a != in_b:
        values = f"{label_of(value_of(in_a))} in A and {label_of(value_of(in_b))} in B"
        raise UsageError(f"a task's '{by}' is {values}; slice by a column on which the runs agree")
    return in_a or in_b


def _left_out(name: str, run: TaskScores, paired: int, metric: str) -> list[str]:
    counts = (
        (run.failed, "rollout", "that failed"),
        (run.not_run, "rollout", "with too long a prompt" if run.file.validation else "not yet run"),
        (run.without_metric, "rollout", f"without '{metric}'"),
        (len(run) - paired, "task", "without a score in both runs"),
    )
    listed = [f"{_count(count, noun)} {why}" for count, noun, why in counts if count]
    return [f"Left out of {name}: {', '.join(listed)}."] if listed else []


def _count(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"
