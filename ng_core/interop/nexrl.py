"""The classes that a NexRL workspace imports."""

import sys
from dataclasses import dataclass, field
from typing import Any

from ng_core.jsontext import Json


@dataclass
class EvaluationTarget:
    """An episode: the model's last message, every item in order, and whether a token limit cut it short."""

    final_answer: str
    observation: list[Json]
    is_truncated: bool = False


@dataclass
class EvaluationRunResult:
    """A reward, with numbers that runs report as means and anything else for the output."""

    reward: float = 0.0
    ground_truth: Any = ""
    metrics: dict[str, float] = field(default_factory=dict)
    extra_info: Json = field(default_factory=dict)


class Evaluator:
    """Scores the episodes of a `nexau` worker. Each rollout gets a shallow copy of one instance, and a thread."""

    def evaluate(self, data: Json, evaluation_target: EvaluationTarget) -> EvaluationRunResult:
        raise NotImplementedError


class BaseNexAURolloutWorker:
    """Subclass it to choose what a `rollout_worker` asks the model."""

    def format_task_query(self, data_item: Json) -> str:
        """The user's message for a row."""
        raise NotImplementedError


def enter_workspace(folder: str | None) -> None:
    """Last on the path: its files can import each other, but can't shadow a library."""
    if folder and folder not in sys.path:
        sys.path.append(folder)
