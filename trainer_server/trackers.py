"""Copies of the metrics for TensorBoard, Weights & Biases and SwanLab."""

import logging
import os
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from ng_core.jsontext import Json
from ng_core.protocol.errors import UsageError
from ng_core.protocol.wire import without_nulls
from trainer_server.config import TrainerConfig

logger = logging.getLogger(__name__)
Log = Callable[[dict[str, float], int], object]


class Trackers:
    """One that can't start stops the run before its first step. One that fails later only warns.

    `earlier_rows` are those up to the checkpoint that is resumed. A tracker that can't go back to it starts with them.
    """

    def __init__(
        self, config: TrainerConfig, run_id: str, details: Json, first_step: int, earlier_rows: list[Json]
    ) -> None:
        self._closers, self._logs = ExitStack(), dict[str, Log]()
        self._config, self._run_id, self._details, self._first_step = config, run_id, details, first_step
        self._earlier_rows = earlier_rows
        for name in config.trackers:
            try:
                self._logs[name] = getattr(self, f"_{name}")()
            except Exception as error:
                raise UsageError(f"{name} did not start: {error}. Log in to it, or set its mode to offline") from None

    def add(self, row: Json) -> None:
        for name, log in self._logs.items():
            try:
                log(_values_in(row), row["step"])
            except Exception as error:
                logger.warning("%s did not take the metrics of step %d: %s", name, row["step"], error)

    def close(self) -> None:
        try:
            self._closers.close()
        except Exception as error:
            logger.warning("a tracker did not finish: %s", error)

    def _tensorboard(self) -> Log:
        from torch.utils.tensorboard import SummaryWriter

        # The purge hides what an earlier start wrote from this step on.
        writer = SummaryWriter(str(self._config.folder / "tensorboard"), purge_step=self._first_step, flush_secs=5)
        self._closers.enter_context(writer)
        return lambda values, step: [writer.add_scalar(name, value, step) for name, value in values.items()]

    def _wandb(self) -> Log:
        import wandb

        options = self._options(self._config.wandb, mode="WANDB_MODE", project="WANDB_PROJECT", name="WANDB_NAME")
        if options.get("mode", "online") == "online":
            options |= {"id": self._run_id, "resume": "allow"}
        run = wandb.init(**options, dir=self._config.folder)
        self._closers.callback(run.finish)
        # Its own step only counts upwards, and ours goes back after a crash.
        run.define_metric("*", step_metric="step")

        def log(values: dict[str, float], step: int) -> None:
            run.log(values | {"step": step})

        return log if run.resumed else self._caught_up(log)

    def _swanlab(self) -> Log:
        import swanlab

        variables = {"mode": "SWANLAB_MODE", "project": "SWANLAB_PROJ_NAME", "name": "SWANLAB_EXP_NAME"}
        # Always a new run: a resumed one keeps the first value that it was given for a step.
        swanlab.init(**self._options(self._config.swanlab, **variables), log_dir=str(self._config.folder / "swanlab"))
        self._closers.callback(swanlab.finish)
        return self._caught_up(lambda values, step: swanlab.log(values, step=step))

    def _caught_up(self, log: Log) -> Log:
        for row in self._earlier_rows:
            log(_values_in(row), row["step"])
        return log

    def _options(self, block: Any, **variables: str) -> Json:
        """A field that is unset yields to its environment variable, and only then to our default."""
        defaults = {"project": self._config.experiment_name, "name": self._config.trial_name}
        options = {
            field: getattr(block, field) or os.environ.get(variable) or defaults.get(field)
            for field, variable in variables.items()
        }
        return without_nulls(options) | {"config": self._details}


def _values_in(row: Json) -> dict[str, float]:
    return {name: value for name, value in row.items() if value is not None and name != "step"}
