"""`rollmesh.sweep`: train or evaluate under each combination of some settings, and return how each run went."""

import dataclasses
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from ng_core.config.implementations import forget_user_folder
from ng_core.config.load import MeshConfig, load_config
from ng_core.config.overrides import Override
from ng_core.protocol.errors import UsageError
from rollmesh.api.arguments import Arguments, EnvironmentArgument, ModelArgument, PathName, log_warnings, new_folder
from rollmesh.api.events import EventDisplay, Listener, listener_for
from rollmesh.api.failures import saying_how_to_resume, without_secrets
from rollmesh.api.loading import Sweep
from rollmesh.api.loop_thread import LoopThread
from rollmesh.api.tasks import TasksArgument, dataset_name
from rollmesh.api.training import TRAINER
from rollmesh.sweeping.grid import Grid
from rollmesh.sweeping.plan import SweepPlan, plan_sweep
from rollmesh.sweeping.record import SweepRun
from rollmesh.sweeping.runner import run_sweep


def sweep(
    grid: Mapping[str, Iterable[Any]],
    *,
    environment: EnvironmentArgument | None = None,
    model: ModelArgument | None = None,
    tasks: TasksArgument | None = None,
    validation_tasks: TasksArgument | None = None,
    config_paths: Sequence[PathName] | PathName = (),
    overrides: Mapping[str, Any] | None = None,
    progress: bool | Listener = False,
    **settings: Any,
) -> Sweep:
    """Make a run for each combination of the grid's values, one after another. A run that fails ends only itself.

    Args:
        grid: Dotted keys with the values to try, as in `{"trainer.learning_rate": [1e-6, 1e-5], "seed": [0, 1]}`.
        settings: Those of `train` if the config has a trainer or `sweep_mode="train"`, else those of `evaluate`.
            With `output_dir` the same call resumes; without, each call writes to a new folder under `results/`.

    The other arguments are those of `train`.
    """
    arguments = Arguments.of_servers(environment, model).choosing_its_agent()
    if environment is not None and settings.get("sweep_mode") == "train":
        arguments = arguments.plus(TRAINER)
    arguments = arguments.plus({"config_paths": config_paths}, overrides, settings)
    values = _plain_grid(grid)
    default_folder = new_folder(Path("results"), "sweep")
    plan = _plan(values, arguments, default_folder)
    if datasets := _saved_datasets(plan, values, tasks, validation_tasks):
        plan = _plan(values, arguments.plus(datasets), default_folder)
    log_warnings(plan.example)
    folder = plan.folder.absolute()
    with without_secrets(plan.scrub), saying_how_to_resume("output_dir", folder), LoopThread() as thread:
        runs = thread.run(lambda emit: run_sweep(plan, _Events(EventDisplay(plan.scrub, emit))), listener_for(progress))
    return Sweep.of(folder, runs)


def _plain_grid(grid: Mapping[str, Iterable[Any]]) -> Grid:
    if not isinstance(grid, Mapping):
        raise UsageError('grid must map keys to their values, as in {"seed": [0, 1]}')
    for key, values in grid.items():
        if isinstance(values, str | bytes | os.PathLike | Mapping) or not isinstance(values, Iterable):
            raise UsageError(f"grid: {key} must have a list of values; pass a single one in overrides=")
    layers = Arguments().plus({key: list(values) for key, values in grid.items()}).layers
    return {".".join(layer.path): layer.value for layer in layers}


def _plan(grid: Grid, arguments: Arguments, default_folder: Path) -> SweepPlan:
    def load(own: Sequence[Override]) -> MeshConfig:
        try:
            config = load_config([*arguments.layers, *own], classes=arguments.classes)
        finally:
            forget_user_folder()
        if not config.errors:
            arguments.refuse_misfits(config, "sweep")
        return config

    return plan_sweep(grid, load, default_folder)


def _saved_datasets(
    plan: SweepPlan, grid: Grid, tasks: TasksArgument | None, validation_tasks: TasksArgument | None
) -> dict[str, str]:
    """Return the settings that name the tasks. Rows are saved once, in the sweep's folder."""
    if validation_tasks is not None and not plan.trains:
        raise UsageError('validation_tasks are for training; pass sweep_mode="train"')
    given = {"train_fpath" if plan.trains else "input_jsonl_fpath": tasks, "validation_fpath": validation_tasks}
    datasets = {}
    for setting, rows in given.items():
        if rows is None:
            continue
        node = plan.example.tree.members.get(setting)
        if setting in grid or (node and node.value and node.origin.file is None):
            raise UsageError(f"pass either the tasks or {setting}")
        datasets[setting] = dataset_name(rows, plan.folder)
    return datasets


@dataclasses.dataclass(frozen=True)
class _Events:
    """Every run's events go to the one listener."""

    display: EventDisplay

    def starting(self, run: SweepRun, number: int, count: int) -> None:
        self.display.sweep_progress(run.name, number, count)

    def of_training(self, config: MeshConfig) -> EventDisplay:
        return self.display

    def of_collection(self) -> EventDisplay:
        return EventDisplay(self.display.scrub, self.display.emit)

    def table(self, runs: list[SweepRun]) -> None:
        """The caller gets the runs as the result."""
