"""Which validation was the best, and whether a run should stop for want of a better one. No I/O."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import Field

from ng_core.config.schema import Count, Operational, Section
from ng_core.jsontext import Json
from ng_core.protocol.errors import UsageError, did_you_mean
from trainer_server.policy_config import NonNegative


class BestConfig(Section):
    keep_best: Annotated[bool, Operational] = Field(
        default=True,
        description="Keeps the checkpoint of the best validation besides the `keep_last` newest, and links `best` in "
        "the run's folder to it.",
    )
    best_metric: Annotated[str | None, Operational] = Field(
        default=None,
        description="The key of a validation's row in `metrics.jsonl` that `keep_best` and early stopping go by. If "
        "unset, `val_reward_mean`, or `val_loss` where there is no reward.",
    )
    best_is: Annotated[Literal["auto", "highest", "lowest"], Operational] = Field(
        default="auto",
        description="Which value of `best_metric` is the best. `auto` is the lowest for a name with the word `loss` or "
        "`kl`, else the highest.",
    )
    early_stopping_patience: Annotated[Count | None, Operational] = Field(
        default=None,
        description="The run ends once this many validations in a row have not improved on the best. Raising it "
        "extends a run that has ended so.",
    )
    early_stopping_min_delta: Annotated[NonNegative, Operational] = Field(
        default=0, description="For early stopping, only a gain of more than this is an improvement."
    )


@dataclass(frozen=True)
class Best:
    step: int
    metric: str
    value: float


def is_validation(row: Json) -> bool:
    return "val_seconds" in row or "val_reward_mean" in row


class Ranking:
    """It reads the rows of the metrics, so a resumed run decides as it would have without the break."""

    def __init__(self, config: BestConfig, first_step: int) -> None:
        self._config = config
        self._first_step = first_step

    def require_metric(self, validation: Json) -> None:
        name = self._config.best_metric
        if name and name not in validation:
            hint = did_you_mean(name, validation) or f"; it has {', '.join(validation)}"
            raise UsageError(f"best_metric: a validation gives no '{name}'{hint}")

    def best(self, rows: list[Json], among: Collection[int]) -> Best | None:
        """Of equals, the first is the best."""
        return max((found for found in self._measured(rows) if found.step in among), key=self._merit, default=None)

    def has_stalled(self, rows: list[Json]) -> bool:
        config = self._config
        if not config.early_stopping_patience:
            return False
        record = None
        misses = 0
        for merit in map(self._merit, self._measured(rows)):
            if record is None or merit > record + config.early_stopping_min_delta:
                record = merit
                misses = 0
            else:
                misses += 1
        return misses >= config.early_stopping_patience

    def _measured(self, rows: list[Json]) -> list[Best]:
        """The validation before the first step has no checkpoint, and takes no part."""
        found = []
        for row in filter(is_validation, rows):
            name = self._config.best_metric or ("val_reward_mean" if "val_reward_mean" in row else "val_loss")
            if row["step"] > self._first_step and row.get(name) is not None:
                found.append(Best(row["step"], name, row[name]))
        return found

    def _merit(self, found: Best) -> float:
        direction = self._config.best_is
        if direction == "auto":
            direction = "lowest" if {"loss", "kl"} & set(re.split("[_/]", found.metric)) else "highest"
        return -found.value if direction == "lowest" else found.value
