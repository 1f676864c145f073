"""Carry out a sweep's runs, one after another. Each resumes by itself, so a finished one has nothing to do."""

import asyncio
import contextlib
import logging
from pathlib import Path
from typing import Protocol

from ng_core.config.load import MeshConfig
from ng_core.jsontext import Json
from ng_core.protocol.errors import MeshError, ResumableError, RunError, UsageError
from rollmesh import training
from rollmesh.collect.collector import collect
from rollmesh.collect.display import Display
from rollmesh.collect.files import RunFiles
from rollmesh.results.rows import at, parse
from rollmesh.sweeping.grid import Combination
from rollmesh.sweeping.plan import SweepPlan
from rollmesh.sweeping.record import SweepRecord, SweepRun

logger = logging.getLogger(__name__)
_TRAINING_METRICS = ("step", "reward_mean", "loss", "val_reward_mean", "val_reward_stderr", "val_loss")
_COLLECTION_METRICS = ("scored", "failed", "mean_reward", "mean_reward_stderr")


class SweepDisplay(Protocol):
    """A sweep needs this from whoever shows it."""

    def starting(self, run: SweepRun, number: int, count: int) -> None:
        """Say which run begins. They are numbered from 1."""

    def of_training(self, config: MeshConfig) -> training.TrainingDisplay:
        """Return what shows this training run."""

    def of_collection(self) -> Display:
        """Return what shows a collection."""

    def table(self, runs: list[SweepRun]) -> None:
        """Show the outcome, also of a sweep that was stopped."""


async def run_sweep(plan: SweepPlan, display: SweepDisplay) -> list[SweepRun]:
    for name, reason in plan.refusals.items():
        logger.warning("%s has a bad config, and will fail: %s", name, reason)
    with SweepRecord(plan.folder) as record:
        runs = [_entry_for(combination, plan, record) for combination in plan.combinations]
        record.save()
        try:
            for number, (combination, run) in enumerate(zip(plan.combinations, runs, strict=True), 1):
                display.starting(run, number, len(runs))
                await _carry_out(plan, combination, run, record, display)
                if run.status == "stopped":
                    raise ResumableError(f"the trainer of {run.name} was told to stop, and has saved its last step")
        finally:
            display.table(runs)
    return runs


def _entry_for(combination: Combination, plan: SweepPlan, record: SweepRecord) -> SweepRun:
    new = SweepRun(name=combination.name, path=plan.path_of(combination), overrides=combination.values)
    saved = record.runs.setdefault(new.name, new)
    if (saved.path, saved.overrides.keys()) != (new.path, new.overrides.keys()):
        raise UsageError(f"{plan.folder} holds another sweep's run named {new.name}; choose another +output_dir")
    return saved


async def _carry_out(
    plan: SweepPlan, combination: Combination, run: SweepRun, record: SweepRecord, display: SweepDisplay
) -> None:
    run.status = "running"
    run.error = None
    record.save()
    try:
        config = plan.config_of(combination)
        if plan.trains:
            status = await training.train(config, display.of_training(config))
            run.status = "done" if status.state == "done" else "stopped"
        elif await collect(config, display.of_collection()):
            run.status = "done"
        else:
            raise RunError(_why_unscored(plan.folder / run.path))
    except (UsageError, RunError, MeshError, OSError) as error:
        run.status = "failed"
        run.error = plan.scrub(str(error))
        logger.warning("%s has failed: %s", run.name, run.error)
    except asyncio.CancelledError:
        run.status = "stopped"
        raise
    finally:
        path = plan.folder / run.path
        run.metrics = _last_training_metrics(path) if plan.trains else _collection_metrics(path)
        record.save()


def _why_unscored(rollouts: Path) -> str:
    with contextlib.suppress(OSError), RunFiles(rollouts).failures.open("rb") as file:
        if message := at(parse(file.readline()), "error", "message"):
            return f"not every rollout is scored; the first failure: {message}"
    return "not every rollout is scored"


def _last_training_metrics(folder: Path) -> Json:
    latest: Json = {}
    with contextlib.suppress(OSError), (folder / "metrics.jsonl").open("rb") as file:
        for line in file:
            latest |= parse(line) or {}
    if "reward_mean" in latest:  # A policy gradient's loss says nothing about a run.
        latest.pop("loss", None)
    return {name: latest[name] for name in _TRAINING_METRICS if name in latest}


def _collection_metrics(rollouts: Path) -> Json:
    saved = RunFiles(rollouts).saved_metrics()
    return {name: saved[name] for name in _COLLECTION_METRICS if name in saved}
