"""`rollmesh.train`: run a trainer to its end, and return the run."""

from collections.abc import Mapping, Sequence
from typing import Any

from ng_core.config.load import MeshConfig
from ng_core.protocol.errors import ResumableError, UsageError
from rollmesh import training
from rollmesh.api.arguments import (
    POLICY,
    Arguments,
    EnvironmentArgument,
    ModelArgument,
    PathName,
    log_warnings,
    new_folder,
)
from rollmesh.api.events import EventDisplay, Listener, listener_for
from rollmesh.api.failures import saying_how_to_resume, without_secrets
from rollmesh.api.loading import TrainingRun, load_training_run
from rollmesh.api.loop_thread import LoopThread
from rollmesh.api.tasks import TasksArgument, dataset_name
from rollmesh.used_settings import TRAINING

TRAINER = {"trainer": {"trainer_server": {"policy_trainer": {"model_server": POLICY}}}}
_FOLDER_SETTINGS = ("output_dir", "experiment_name", "trial_name")


def train(
    *,
    environment: EnvironmentArgument | None = None,
    model: ModelArgument | None = None,
    tasks: TasksArgument | None = None,
    validation_tasks: TasksArgument | None = None,
    config_paths: Sequence[PathName] | PathName = (),
    overrides: Mapping[str, Any] | None = None,
    progress: bool | Listener = False,
    **settings: Any,
) -> TrainingRun:
    """Start a trainer with its servers, train, stop them, and return the run. Ctrl-C saves the last finished step.

    Args:
        environment: A subclass of `ng_core.Environment`, a built-in's name, or `"file.py:Class"`.
        model: A Hugging Face name or a folder, or a model server as in `{"sglang_model": {...}}`.
        tasks: Rows, a DataFrame, a file or a Hugging Face dataset's name. Default: the agent's train dataset.
        validation_tasks: Held-out tasks, in any of those forms.
        config_paths: YAML files. Without an environment, they must define the trainer.
        overrides: Config values by dotted key, as in `{"trainer.learning_rate": 1e-5}`.
        progress: True prints progress, and a function gets each event.
        settings: Those of `ng_train`, such as `max_steps`. With `output_dir` the same call resumes; if nothing names
            a folder, each call writes to a new one under `results/`.
    """
    arguments = Arguments.of_servers(environment, model).choosing_its_agent()
    if environment is not None:
        arguments = arguments.plus(TRAINER)
    arguments = arguments.plus({"config_paths": config_paths}, overrides, settings)
    config = _config_with_files(arguments, {"train_fpath": tasks, "validation_fpath": validation_tasks})
    log_warnings(config)
    folder = training.folder_of(training.trainer_of(config), config).absolute()
    with without_secrets(config.scrub), saying_how_to_resume("output_dir", folder), LoopThread() as thread:
        status = thread.run(
            lambda emit: training.train(config, EventDisplay(config.scrub, emit)), listener_for(progress)
        )
        if status.state == "stopped":
            raise ResumableError(f"the trainer was told to stop, and has saved step {status.step}")
    return load_training_run(folder)


def _config_with_files(arguments: Arguments, datasets: dict[str, TasksArgument | None]) -> MeshConfig:
    """Only a loaded config says where the run's folder is, and rows that are saved there must then enter the config."""
    config = arguments.load("train", TRAINING)
    trainer = training.trainer_of(config)
    folder = training.folder_of(trainer, config)
    chosen: dict[str, object] = {}
    if not any(trainer.fields.get(name) for name in _FOLDER_SETTINGS):
        folder = chosen["output_dir"] = new_folder(config.settings.output_dir, "training")
    for setting, tasks in datasets.items():
        if tasks is None:
            continue
        if getattr(config.settings, setting) and config.tree.origin_at((setting,)).file is None:
            raise UsageError(f"pass either the tasks or {setting}")
        chosen[setting] = dataset_name(tasks, folder)
    return arguments.plus(chosen).load("train", TRAINING) if chosen else config
