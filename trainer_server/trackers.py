"""Copies of the metrics for TensorBoard, Weights & Biases and SwanLab."""

import logging
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from ng_core.jsontext import Json
from ng_core.protocol.errors import UsageError
from trainer_server.config import TrainerConfig

logger = logging.getLogger(__name__)
Log = Callable[[dict[str, float], int], object]


class Trackers:
    """One that can't start stops the run before its first step. One that fails later only warns."""

    def __init__(self, config: TrainerConfig, run_id: str, details: Json, first_step: int) -> None:
        self._closers, self._logs = ExitStack(), dict[str, Log]()
        self._config, self._run_id, self._details, self._first_step = config, run_id, details, first_step
        for name in config.trackers:
            try:
                self._logs[name] = getattr(self, f"_{name}")()
            except Exception as error:
                raise UsageError(f"{name} did not start: {error}. Log in to it, or set its mode to offline") from None

    def add(self, row: Json) -> None:
        values = {name: value for name, value in row.items() if value is not None and name != "step"}
        for name, log in self._logs.items():
            try:
                log(values, row["step"])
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

        run = wandb.init(**self._options(self._config.wandb), dir=self._config.folder)
        self._closers.callback(run.finish)
        # Its own step only counts upwards, and ours goes back after a crash.
        run.define_metric("*", step_metric="step")
        return lambda values, step: run.log(values | {"step": step})

    def _swanlab(self) -> Log:
        import swanlab

        swanlab.init(**self._options(self._config.swanlab), log_dir=str(self._config.folder / "swanlab"))
        self._closers.callback(swanlab.finish)
        return lambda values, step: swanlab.log(values, step=step)

    def _options(self, block: Any) -> Json:
        names = {
            "project": block.project or self._config.experiment_name,
            "name": block.name or self._config.trial_name,
        }
        resume = {"id": self._run_id, "resume": "allow"} if block.mode == "online" else {}
        return {"mode": block.mode, "config": self._details, **names, **resume}
