"""The environment's fields, and those of its rows."""

import importlib.metadata
import os
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, Field, model_validator

from ng_core.config.schema import Count, Operational, Positive, Section
from ng_core.environment import EnvironmentConfig
from resources_servers.grading.answers import from_json_text
from resources_servers.reasoning_gym.audited import TASKS, VERSION, checked_task

TaskName = Annotated[str, AfterValidator(checked_task)]
_DEFAULT_TASK = "chain_sum"


class Task(BaseModel):
    """A row says how to generate its entry again, because not every entry survives being stored as JSON."""

    task: TaskName
    options: Annotated[dict[str, Any], BeforeValidator(from_json_text)] = {}
    seed: int = Field(ge=0, lt=2**31)
    index: int = Field(ge=0, lt=20_000)
    question: str


class Source(Section):
    """One task of a mix."""

    task: TaskName = Field(description="The task's name in reasoning-gym.")
    options: dict[str, Any] = Field(default_factory=dict, description="That task's own options.")
    weight: Positive = Field(default=1, description="Its share of the rows, relative to the other weights.")


class ReasoningGymConfig(EnvironmentConfig):
    """The environment generates and scores the tasks of reasoning-gym."""

    task: TaskName | None = Field(
        default=None, description=f"The task to generate. Without this or `mix`, it is `{_DEFAULT_TASK}`."
    )
    options: dict[str, Any] = Field(
        default_factory=dict, description="The options of `task`, as reasoning-gym names them, such as `max_terms`."
    )
    mix: list[Source] = Field(
        default_factory=list, description="Several tasks in place of `task`, each with its options and its weight."
    )
    seed: int = Field(default=0, description="Chooses the generated questions. No seed moves one to the other split.")
    train_size: Count = Field(default=1000, description="How many rows are generated for training.")
    validation_size: Count = Field(
        default=100, description="How many held-out rows are generated, if there are that many different questions."
    )
    instruction: str = Field(
        default="Give your final answer between <answer> and </answer> tags, with nothing else inside them. If the "
        "question shows a format for the answer, follow it exactly.",
        description="What follows the question in each generated prompt.",
    )
    partial_credit: bool = Field(
        default=True,
        description="Keeps the scores between 0 and 1 that many tasks give to a wrong answer. With false, those are 0.",
    )
    grading_timeout: Positive = Field(
        default=10, description="CPU seconds for scoring one answer. An answer that needs more scores 0."
    )
    generation_timeout: Positive = Field(
        default=120, description="CPU seconds for generating one question. Going over is an error."
    )
    num_processes: Annotated[Count, Operational] = Field(
        default_factory=lambda: min(8, os.cpu_count() or 1),
        description="The most processes that score at once. The default is the number of CPUs, up to 8.",
    )

    @model_validator(mode="after")
    def _task_or_mix(self) -> "ReasoningGymConfig":
        if self.mix and (self.task or self.options):
            raise ValueError("takes either task, with options, or mix")
        return self

    @classmethod
    def choices(cls) -> dict[str, list[str]]:
        return {"task": list(TASKS) if installed_version() == VERSION else []}

    def extras(self) -> dict[str, str]:
        return {"reasoning-gym": "reasoning_gym"}

    def sources(self) -> list[Source]:
        return self.mix or [Source(task=self.task or _DEFAULT_TASK, options=self.options)]


def installed_version() -> str | None:
    try:
        return importlib.metadata.version("reasoning-gym")
    except importlib.metadata.PackageNotFoundError:
        return None
