"""The trainer's fields that say what it learns from: sources of tasks, their rollouts, or users' feedback."""

from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, PlainValidator, field_validator

from ng_core.config.schema import AgentRef, Count, ModelRef, Operational, Positive, Section, Whole
from ng_core.datasets.options import DatasetOptions
from ng_core.jsontext import Json
from ng_core.protocol.responses import ResponsesParams
from trainer_server.objectives.config import ObjectiveConfig
from trainer_server.policy_config import block_or_switch


def _dataset_name(value: Any) -> Path | str:
    """As a Path, a name is looked for beside the file that sets it."""
    if not isinstance(value, str | Path) or not value:
        raise ValueError("must be a file, or the name of a Hugging Face dataset")
    return value if str(value).startswith("hf://") else Path(value)


DatasetName = Annotated[Path | str, PlainValidator(_dataset_name)]
SourceName = Annotated[str, Field(pattern=r"^[\w-]+$")]


class SourceOptions(DatasetOptions):
    """Each source may set these for itself, and otherwise takes them from the trainer."""

    train_fpath: Annotated[DatasetName | None, Operational] = Field(
        default=None,
        description="The dataset to train on, shuffled anew each epoch. If unset, the agent's `train` datasets, else "
        "the tasks that it or its environment generates, else its `example` ones that did not come with Rollmesh.",
    )
    validation_fpath: Annotated[DatasetName | None, Operational] = Field(
        default=None,
        description="The dataset to validate on. If unset, the agent's `validation` datasets, else the generated ones "
        "if training's are generated. An unreadable row counts in `val_failed`.",
    )
    validation_split: Annotated[str | None, Operational] = Field(
        default=None,
        description="The split to validate on, of the dataset in `validation_fpath`, else of the training dataset.",
    )
    validation_limit: Annotated[Count | None, Operational] = Field(
        default=None, description="Validates on only this many rows, from the start of the dataset."
    )
    validation_repeats: Annotated[Count, Operational] = Field(
        default=1, description="Rollouts of each validation task."
    )
    validation_params: Annotated[ResponsesParams, Operational] = Field(
        default_factory=ResponsesParams,
        description="Request parameters that replace `responses_create_params` in validation. They may include "
        "temperature 0 and any `top_k`.",
    )
    group_size: Count = Field(
        default=8,
        description="Rollouts of each training task. It must be at least 2 with `max_refills`, `flat_task_rate`, "
        "or an advantage that compares them, such as `grpo`.",
    )
    responses_create_params: ResponsesParams = Field(
        default_factory=ResponsesParams,
        description="Request parameters that replace those of every row; a row's own temperature never counts. "
        "`top_p` brings a `top_k` of 256, which is also the most. `seed` and temperature 0 are refused.",
    )
    teacher: ModelRef | None = Field(
        default=None,
        description="A model server with the policy's vocabulary. It scores the tokens that the policy has sampled, "
        "and the policy moves towards it.",
    )
    max_prompt_tokens: Count | None = Field(
        default=None,
        description="A task whose first prompt has more tokens is left out, and counted as `too_long`. It must be "
        "below `max_sequence_tokens` and the model's `max_model_len`.",
    )
    max_sequence_tokens: Count | None = Field(
        default=None,
        description="The most tokens in a prompt and its reply together, within the model's context. Replies are cut "
        "to fit, and an episode that reaches it ends and is scored.",
    )


class SourceConfig(SourceOptions):
    agent: AgentRef = Field(description="The agent that plays this source's tasks. If unset, the source's own name.")
    weight: Positive = Field(
        default=1, description="This source's share of the tasks that are drawn, relative to the other sources."
    )

    @property
    def sampling(self) -> Json:
        """These replace each training row's parameters."""
        return {"temperature": 1.0} | self.responses_create_params.model_dump(exclude_unset=True)

    @property
    def validation_sampling(self) -> Json:
        return self.sampling | self.validation_params.model_dump(exclude_unset=True)


class Feedback(Section):
    reports_per_step: Count = Field(
        default=16,
        description="Reports in one step, oldest first. It must be at least 2 with `reinforce_plus_plus`.",
    )


class DataConfig(SourceOptions, ObjectiveConfig):
    # The fingerprint has the sources with their rows instead of their file names.
    sources: Annotated[dict[SourceName, SourceConfig], Operational] = Field(
        description="Agents with their datasets, by name; each takes the trainer's value of a field that it does not "
        "set. If unset, the agent that `agent_name` names, else every agent that plays rollouts itself."
    )
    feedback: Annotated[Feedback | None, BeforeValidator(block_or_switch)] = Field(
        default=None,
        description="Learns from users' reports instead of rollouts: `true`, or a block. The policy needs "
        "`keep_completions`, and fields about datasets and rollouts are refused.",
    )
    groups_per_step: Count = Field(default=8, description="Tasks in one step, each with `group_size` rollouts.")
    batch_size: Count = Field(default=32, description="Chats in one step of `sft`, or pairs in one of `dpo`.")
    max_staleness: Whole = Field(
        default=0, description="How many steps sampling may run ahead of training. With 0 the two are synchronous."
    )
    max_refills: Whole = Field(
        default=0,
        description="In each step, up to this many groups whose rewards are all equal are replaced by new tasks.",
    )
    flat_task_rate: Annotated[float, Field(ge=0.001, le=1)] = Field(
        default=1,
        description="A task whose last group had equal rewards, as when it is always or never solved, is drawn this "
        "often relative to the others. With 1, all tasks are drawn alike.",
    )
    max_failure_rate: Annotated[float, Field(ge=0, lt=1), Operational] = Field(
        default=0.25,
        description="The run stops above this share of failed rollouts, over about four steps or in one validation. "
        "A dataset with a higher share of unreadable rows is refused.",
    )
    max_attempts: Annotated[Count, Operational] = Field(
        default=5,
        description="Attempts at a rollout, or at a push of weights, whose error may pass. The first one counts.",
    )
    num_samples_in_parallel: Annotated[Count, Operational] = Field(
        default=256, description="The most rollouts in flight at once."
    )

    @property
    def step_groups(self) -> int:
        return self.feedback.reports_per_step if self.feedback else self.groups_per_step

    def source(self, name: str) -> SourceConfig:
        """Return a source with the trainer's values where it has none of its own."""
        own = self.sources[name]
        inherited = SourceOptions.model_fields.keys() - own.model_fields_set
        if self.is_supervised:
            # The trainer's datasets then hold chats, and a source only validates, on tasks.
            inherited -= {"train_fpath", "validation_fpath", "validation_split", *DatasetOptions.model_fields}
        merged = {field: getattr(self, field) for field in inherited}
        for field in ("responses_create_params", "validation_params"):
            of_trainer = getattr(self, field).model_dump(exclude_unset=True)
            of_source = getattr(own, field).model_dump(exclude_unset=True)
            merged[field] = ResponsesParams.model_validate(of_trainer | of_source)
        return own.model_copy(update=merged)

    @field_validator("sources", mode="before")
    @classmethod
    def _named_after_their_agents(cls, sources: Any) -> Any:
        if not isinstance(sources, dict):
            return sources
        return {name: _with_agent(name, source or {}) for name, source in sources.items()}


def _with_agent(name: str, source: Any) -> Any:
    return {"agent": name} | source if isinstance(source, dict) else source
