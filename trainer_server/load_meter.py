"""How the time of a run's steps divides among the model, the environments and the update. No I/O."""

from collections import deque

from ng_core.jsontext import Json
from ng_core.protocol.training import StepLoad
from trainer_server.data.config import DataConfig
from trainer_server.data.pool import Batch

_STEPS_KEPT = 1000


class LoadMeter:
    def __init__(self, config: DataConfig) -> None:
        self._config = config
        self.steps = deque[StepLoad](maxlen=_STEPS_KEPT)
        self.warm_up_seconds: list[float] = []
        # How many steps in a row have sampled as far ahead as they may.
        self._full_steps = 0

    def add(self, batch: Batch, seconds: Json, running_seconds: float, steps_left: int) -> Json:
        """Return the figures for the step's row. `running_seconds` is for how much of it any group was running."""
        config = self._config
        share = _models_share(batch)
        if share is None:
            return {}
        # A synchronous step lasts as long as its slowest group.
        group_seconds = batch.group_seconds / config.groups_per_step if config.max_staleness else running_seconds
        figures = {
            "group_seconds": group_seconds,
            "group_model_seconds": group_seconds * share,
            "sampler_seconds": min(running_seconds, group_seconds * share),
        }
        depth = config.max_staleness + 1
        self._full_steps = self._full_steps + 1 if steps_left >= depth else 0
        if len(self.warm_up_seconds) < depth:
            self.warm_up_seconds.append(seconds["step_seconds"])
        elif self._full_steps > depth:
            self.steps.append(StepLoad.model_validate(seconds | figures))
        return figures


def _models_share(batch: Batch) -> float | None:
    """The rest of a rollout's time goes to tools and verifiers, which more engines would not make faster."""
    timings = [row.get("_ng_timings") or {} for outcome in batch.seen for row in outcome.rows]
    timed = [timing for timing in timings if "model_seconds" in timing]
    if not (total := sum(timing["seconds"] for timing in timed)):
        return None
    return float(min(1, sum(timing["model_seconds"] for timing in timed) / total))
