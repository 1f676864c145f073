"""`rollmesh.load`, and the results that it shares with `evaluate` and `train`."""

import os
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from ng_core.config.settings import Settings
from ng_core.jsontext import Json
from ng_core.protocol.errors import UsageError, missing_extra
from ng_core.protocol.responses import Response
from ng_core.protocol.rows import keep_aside
from rollmesh.collect.files import RunFiles, index_of
from rollmesh.collect.tally import Tally
from rollmesh.results.rows import at, parse
from rollmesh.results.saved_rollouts import SavedRollouts
from rollmesh.review.files import KEY, ReviewPaths
from rollmesh.sweeping.record import RECORD, SweepRun, saved_runs

if TYPE_CHECKING:
    import pandas

_READING_SETTINGS = ("max_body_bytes", "max_nesting", "pass_reward")
_FIRST_COLUMNS = ("task_index", "rollout_index", "reward", "termination", "reply", "failure")


@dataclass(frozen=True, repr=False)
class Evaluation:
    """A collection's results. Rollouts and failures are their files' lines, in the order of the tasks."""

    path: Path
    metrics: Json
    rollouts: list[Json]
    # They have an `error` and no reward, and count in no mean.
    failures: list[Json]
    # Where the run came from. It is empty for a run of an earlier release.
    provenance: Json = field(default_factory=dict)
    # The config that runs it again, which `config_paths=` takes.
    run_config: Path | None = None

    def __repr__(self) -> str:
        mean = self.metrics["mean_reward"]
        reward = "no reward" if mean is None else f"mean reward {mean:.3f}"
        counts = f"{len(self.rollouts)} of {self.metrics['expected']} scored, {len(self.failures)} failed"
        return f"<Evaluation: {counts}, {reward}, in {self.path}>"

    def to_pandas(self) -> "pandas.DataFrame":
        """Return a row for each rollout. A failed one has its cause under `failure`, and NaN as its reward."""
        records = sorted([*self.rollouts, *self.failures], key=index_of)
        rows = [_table_row(record) for record in records]
        return _data_frame(rows, _FIRST_COLUMNS).astype({"reward": float})


@dataclass(frozen=True, repr=False)
class TrainingRun:
    """A training run's results."""

    folder: Path
    # The lines of `metrics.jsonl`: one for each step, and one for each validation.
    metrics: list[Json]
    failures: list[Json]
    # The trained model's folder, which `model=` takes. It is None until a run has reached its last step.
    final: Path | None
    # Where the run came from. It is empty for a run of an earlier release.
    provenance: Json = field(default_factory=dict, kw_only=True)
    # The config that runs it again, which `config_paths=` takes.
    run_config: Path | None = field(default=None, kw_only=True)

    def __repr__(self) -> str:
        steps = max((row["step"] for row in self.metrics), default=0)
        return f"<TrainingRun: {steps} steps, {'finished' if self.final else 'no final model'}, in {self.folder}>"

    def to_pandas(self) -> "pandas.DataFrame":
        """Return a row for each step, with the metrics of its validation if it had one."""
        by_step: dict[int, Json] = {}
        for row in self.metrics:
            by_step[row["step"]] = row | by_step.get(row["step"], {})
        return _data_frame(list(by_step.values()), ("step",))


@dataclass(frozen=True, repr=False)
class Review:
    """An audit's results, or those of scoring a training run again."""

    # The file of the reviewed rollouts.
    path: Path
    # The contents of `review.json`, with its findings.
    record: Json
    # A dict for each step and split.
    metrics: list[Json]
    rollouts: list[Json]
    failures: list[Json]

    def __repr__(self) -> str:
        return f"<Review: {self.record['title']!r}, {len(self.rollouts)} rollouts, in {self.path}>"

    def to_pandas(self) -> "pandas.DataFrame":
        """Return a row for each step and split."""
        return _data_frame(self.metrics, ("step", "split", "count"))


@dataclass(frozen=True, repr=False)
class Sweep:
    """A sweep's results."""

    folder: Path
    # Each has `name`, `path` (which `load` takes), `overrides`, `status`, `error` and its closing `metrics`.
    runs: list[Json]

    @classmethod
    def of(cls, folder: Path, runs: list[SweepRun]) -> "Sweep":
        return cls(folder, [run.model_dump() | {"path": folder / run.path} for run in runs])

    def __repr__(self) -> str:
        done = sum(run["status"] == "done" for run in self.runs)
        return f"<Sweep: {done} of {len(self.runs)} runs done, in {self.folder}>"

    def to_pandas(self) -> "pandas.DataFrame":
        """Return a row for each run, with a column for each swept key and each closing metric."""
        rows = []
        for run in self.runs:
            outcome = {name: run[name] for name in ("name", "status", "error", "path")}
            rows.append(run["overrides"] | run["metrics"] | outcome)
        return _data_frame(rows, ("name", "status"))


def load(path: str | os.PathLike[str], *, by: str | None = None) -> Evaluation | TrainingRun | Sweep | Review:
    """Read a collection or a review, given its rollouts file or its folder, or a training run's or a sweep's folder.

    With `by`, a collection's metrics are given for each value of that column too.
    """
    place = Path(path).expanduser().absolute()
    if review := ReviewPaths.of_saved(place):
        if by:
            raise UsageError(f"by is for a collection, and {place} is a review")
        return load_review(review)
    if not place.is_dir():
        return load_evaluation(place, by)
    if by and not (place / "rollouts.jsonl").is_file():
        raise UsageError(f"by is for a collection, and {place} holds none; rollmesh.compare slices training runs")
    if (place / RECORD).is_file():
        return Sweep.of(place, saved_runs(place))
    if (place / "metrics.jsonl").is_file():
        return load_training_run(place)
    if (place / "rollouts.jsonl").is_file():
        return load_evaluation(place / "rollouts.jsonl", by)
    raise UsageError(f"{place} has neither a training run's metrics.jsonl nor a rollouts.jsonl; name a rollouts file")


def path_of(run: str | os.PathLike[str] | Evaluation | TrainingRun) -> Path:
    if isinstance(run, Evaluation):
        return run.path
    if isinstance(run, TrainingRun):
        return run.folder
    return Path(run).expanduser()


def load_evaluation(path: Path, by: str | None = None) -> Evaluation:
    if not path.exists():
        raise UsageError(f"{path}: no such file or folder")
    files = RunFiles(path)
    record = files.saved_record()
    if record is None:
        raise UsageError(f"{files.run} is missing. It says what {path} is a part of, so keep the two together")
    settings = Settings.model_validate({name: record.config[name] for name in _READING_SETTINGS & record.config.keys()})
    rollouts = _records_in(SavedRollouts(path, settings))
    failed = _records_in(SavedRollouts(files.failures, settings, failures=True)) if files.failures.exists() else []
    saved = files.saved_metrics()
    by = by or at(saved, "by", "column")
    # Counted again, because a run that was killed has saved more rollouts than its metrics know of.
    tally = Tally(record.fingerprint.tasks, record.fingerprint.num_repeats, pass_reward=settings.pass_reward, by=by)
    failures = {}
    try:
        for rollout in rollouts:
            tally.add_score(index_of(rollout), rollout)
        for failure in failed:
            if tally.add_failure(index_of(failure), failure):
                failures[index_of(failure)] = failure
    except (LookupError, TypeError, ValueError):
        raise UsageError(f"{path} or its failures have a line that is no rollout of this run, or repeats one") from None
    metrics = saved | tally.statistics()
    return Evaluation(
        path,
        metrics,
        sorted(rollouts, key=index_of),
        sorted(failures.values(), key=index_of),
        provenance=record.provenance,
        run_config=_if_there(files.run_config),
    )


def load_training_run(folder: Path) -> TrainingRun:
    final = folder / "final"
    provenance = _if_there(folder / "provenance.json")
    return TrainingRun(
        folder=folder,
        metrics=_lines_in(folder / "metrics.jsonl"),
        failures=_lines_in(folder / "failures.jsonl"),
        final=final if final.is_dir() else None,
        provenance=(parse(provenance.read_bytes()) or {}) if provenance else {},
        run_config=_if_there(folder / "run_config.yaml"),
    )


def load_review(paths: ReviewPaths) -> Review:
    return Review(
        path=paths.rollouts,
        record=paths.saved_record() or {},
        metrics=_lines_in(paths.metrics),
        rollouts=_lines_in(paths.rollouts, KEY),
        failures=_lines_in(paths.failures, KEY),
    )


def _if_there(file: Path) -> Path | None:
    return file if file.is_file() else None


def _records_in(saved: SavedRollouts) -> list[Json]:
    with saved:
        return [record for _, _, record in saved]


def _lines_in(path: Path, required: str = "step") -> list[Json]:
    if not path.exists():
        return []
    # What follows the last line break is still being written, or was cut short by a kill.
    *lines, _ = path.read_bytes().split(b"\n")
    rows = []
    for number, line in enumerate(lines, 1):
        row = parse(line)
        if row is None or required not in row:
            raise UsageError(f"{path}: line {number} is not as Rollmesh writes it")
        rows.append(row)
    return rows


def _table_row(record: Json) -> Json:
    rest = {name: value for name, value in record.items() if not name.startswith("_ng_")}
    is_scored = "reward" in record
    row = {
        "task_index": record["_ng_task_index"],
        "rollout_index": record["_ng_rollout_index"],
        "reward": rest.pop("reward", None),
        "termination": rest.pop("termination", None),
        "reply": Response.model_validate(record["response"]).final_text if is_scored else None,
        "failure": None if is_scored else "{type}: {message}".format_map(rest.pop("error")),
    }
    for name in row.keys() & rest.keys():
        keep_aside(rest, name)
    return row | rest


def _data_frame(rows: list[Json], first_columns: tuple[str, ...]) -> "pandas.DataFrame":
    if not find_spec("pandas"):
        raise UsageError(missing_extra("notebook", "to_pandas()"))
    import pandas

    columns = dict.fromkeys([*first_columns, *(name for row in rows for name in row)])
    return pandas.DataFrame({name: _column([row.get(name) for row in rows]) for name in columns})


def _column(values: list[object]) -> "pandas.Series":
    """Left to itself, pandas would round large integers beside a gap, and refuse half a surrogate pair."""
    import pandas

    if None in values and any(type(value) is int and abs(value) > 2**53 for value in values):
        return pandas.Series(values, dtype=object)
    try:
        return pandas.Series(values)
    except UnicodeEncodeError:
        return pandas.Series(values, dtype=object)
