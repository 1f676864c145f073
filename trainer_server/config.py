"""The trainer's fields."""

from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field, PlainValidator, field_validator, model_validator

from ng_core.config.schema import (
    AgentRef,
    Count,
    ModelRef,
    Operational,
    Positive,
    Section,
    ServerConfig,
    Whole,
    name_or_code,
)
from ng_core.config.settings import TrainSettings
from ng_core.datasets.options import DatasetOptions
from ng_core.jsontext import Json
from ng_core.protocol.wire import ResponsesParams
from ng_core.routing import playing_agents
from trainer_server.objectives.advantages import ESTIMATORS, GAE

Weight = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Beta = Annotated[float, Field(ge=0, lt=1)]
Share = Annotated[float, Field(ge=0, le=1)]

# A report stands alone, and may be on a completion from several versions ago. Users' text is kept in one file.
_WITH_FEEDBACK: Json = {"sources": {}, "advantage": "reinforce_plus_plus", "loss": "decoupled_ppo", "save_episodes": 0}


def _dataset_name(value: Any) -> Path | str:
    """As a Path, a name is looked for beside the file that sets it."""
    if not isinstance(value, str | Path) or not value:
        raise ValueError("must be a file, or the name of a Hugging Face dataset")
    return value if str(value).startswith("hf://") else Path(value)


DatasetName = Annotated[Path | str, PlainValidator(_dataset_name)]


class SourceOptions(DatasetOptions):
    """What each source may set for itself, and otherwise takes from the trainer."""

    train_fpath: Annotated[DatasetName | None, Operational] = None
    validation_fpath: Annotated[DatasetName | None, Operational] = None
    validation_split: Annotated[str | None, Operational] = None
    validation_limit: Annotated[Count | None, Operational] = None
    validation_repeats: Annotated[Count, Operational] = 1
    validation_params: Annotated[ResponsesParams, Operational] = Field(default_factory=ResponsesParams)
    group_size: Count = 8
    responses_create_params: ResponsesParams = Field(default_factory=ResponsesParams)
    max_prompt_tokens: Count | None = None
    max_sequence_tokens: Count | None = None


class SourceConfig(SourceOptions):
    agent: AgentRef
    weight: Positive = 1

    @property
    def sampling(self) -> Json:
        """What replaces each training row's parameters."""
        return {"temperature": 1.0} | self.responses_create_params.model_dump(exclude_unset=True)

    @property
    def validation_sampling(self) -> Json:
        return self.sampling | self.validation_params.model_dump(exclude_unset=True)


class Lora(Section):
    rank: Count = 16
    alpha: Positive = 32
    target_modules: list[str] | Literal["all-linear"] = "all-linear"


class Feedback(Section):
    reports_per_step: Count = 16


class Embodied(Section):
    """The fields that apply only to a policy that acts in a simulator."""

    epochs: Count = 10
    mini_batch_size: Count = 256
    reward_scale: Positive = 1
    # These three are GAE's.
    discount: Share = 0.99
    gae_lambda: Share = 0.95
    value_coefficient: Weight = 0.5


class HostedTracker(Section):
    # What is unset comes from the service's own environment variables, such as WANDB_MODE.
    mode: Literal["online", "offline", "disabled"] | None = None
    project: str | None = None
    name: str | None = None


def _switch(value: Any) -> Any:
    """`true` is the block with its defaults, and `false` is none."""
    return ({} if value else None) if isinstance(value, bool) else value


class TrainerConfig(SourceOptions, ServerConfig):
    shared_settings: ClassVar[tuple[str, ...]] = (
        *TrainSettings.model_fields,
        *DatasetOptions.model_fields,
        *("seed", "output_dir", "overwrite", "responses_create_params", "max_attempts", "num_samples_in_parallel"),
    )

    model_server: ModelRef
    # The fingerprint has the sources with their rows instead of their file names.
    sources: Annotated[dict[Annotated[str, Field(pattern=r"^[\w-]+$")], SourceConfig], Operational]
    feedback: Annotated[Feedback | None, BeforeValidator(_switch)] = None
    seed: int = 0
    max_steps: Annotated[Count, Operational] = 100
    groups_per_step: Count = 8
    max_staleness: Whole = 0
    max_refills: Whole = 0
    max_failure_rate: Annotated[float, Field(ge=0, lt=1), Operational] = 0.25
    max_attempts: Annotated[Count, Operational] = 5
    num_samples_in_parallel: Annotated[Count, Operational] = 256

    advantage: Annotated[str, name_or_code([*ESTIMATORS, GAE])] = "grpo"
    turn_discount: Share | None = None
    loss: Annotated[str, name_or_code(("ppo", "decoupled_ppo"))] = "ppo"
    clip_low: Annotated[float, Field(gt=0, le=1)] = 0.2
    clip_high: Positive = 0.2
    dual_clip: Annotated[float, Field(gt=1, allow_inf_nan=False)] | None = None
    importance_cap: Annotated[float, Field(gt=1, allow_inf_nan=False)] = 5
    drop_above_cap: bool = False
    kl_coefficient: Weight = 0
    kl_estimator: Literal["k1", "k2", "k3"] = "k3"
    entropy_coefficient: Weight = 0
    average: Literal["token", "sequence"] = "token"
    mini_batches: Count = 1

    learning_rate: Weight = 1e-6
    warmup_steps: Whole = 0
    adam_betas: tuple[Beta, Beta] = (0.9, 0.999)
    weight_decay: Weight = 0
    max_grad_norm: Positive | None = 1
    lora: Annotated[Lora | None, BeforeValidator(_switch)] = None
    embodied: Annotated[Embodied | None, BeforeValidator(_switch)] = None

    model_name: str | None = None
    device: Annotated[str, Field(pattern=r"^(auto|cpu|cuda(:\d+)?)$"), Operational] = "auto"
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    activation_checkpointing: Annotated[bool | Literal["auto"], Operational] = "auto"
    micro_batch_tokens: Annotated[Count | Literal["auto"], Operational] = "auto"
    compile: Annotated[bool | Literal["auto"], Operational] = "auto"
    max_logprob_gap: Annotated[Positive | Literal["auto"] | None, Operational] = "auto"
    weight_sync: Annotated[Literal["auto", "memory", "folder", "http", "broadcast"], Operational] = "auto"
    threads: Annotated[Count | None, Operational] = None
    ranks: Annotated[Count, Operational] = 1
    nodes: Annotated[Count, Operational] = 1
    collocated: Annotated[bool | Literal["auto"], Operational] = "auto"

    output_dir: Annotated[str | None, Operational] = None
    experiment_name: Annotated[str, Operational] = "training"
    trial_name: Annotated[str, Operational] = "trial"
    overwrite: Annotated[bool, Operational] = False
    check: Annotated[bool, Operational] = False
    validate_every: Annotated[Count | None, Operational] = 10
    save_every: Annotated[Count, Operational] = 10
    keep_last: Annotated[Count, Operational] = 2
    save_episodes: Annotated[Whole | Literal["all"], Operational] = 16
    tensorboard: Annotated[bool, Operational] = False
    wandb: Annotated[HostedTracker | None, BeforeValidator(_switch), Operational] = None
    swanlab: Annotated[HostedTracker | None, BeforeValidator(_switch), Operational] = None

    @property
    def folder(self) -> Path:
        folder = Path(self.output_dir or Path("results", self.experiment_name, self.trial_name)).expanduser()
        return folder / "check" if self.check else folder

    @property
    def is_sharded(self) -> bool:
        return self.ranks * self.nodes > 1

    @property
    def step_groups(self) -> int:
        return self.feedback.reports_per_step if self.feedback else self.groups_per_step

    def source(self, name: str) -> SourceConfig:
        """A source with the trainer's values where it has none of its own."""
        own = self.sources[name]
        merged = {field: getattr(self, field) for field in SourceOptions.model_fields.keys() - own.model_fields_set}
        for field in ("responses_create_params", "validation_params"):
            weak, strong = (getattr(owner, field).model_dump(exclude_unset=True) for owner in (self, own))
            merged[field] = ResponsesParams.model_validate(weak | strong)
        return own.model_copy(update=merged)

    @classmethod
    def fallbacks(cls, fields: Json, variables: Json) -> Json:
        """Without sources, it trains with the agent that `agent_name` names, else with all of them."""
        if _switch(fields.get("feedback")) is not None:
            return {name: value for name, value in _WITH_FEEDBACK.items() if name not in fields}
        chosen = [str(variables["agent_name"])] if variables.get("agent_name") else playing_agents(variables)
        return {} if "sources" in fields else {"sources": {key: {"agent": key} for key in chosen}}

    def extras(self) -> dict[str, str]:
        trackers = {name: name for name in self.trackers}
        model = {"gymnasium": "torch numpy safetensors"} if self.embodied else {"local": "torch transformers"}
        return model | ({"lora": "peft"} if self.lora else {}) | trackers

    @property
    def trackers(self) -> list[str]:
        hosted = [name for name in ("wandb", "swanlab") if (block := getattr(self, name)) and block.mode != "disabled"]
        return ["tensorboard"] * self.tensorboard + hosted

    @field_validator("sources", mode="before")
    @classmethod
    def _named_after_their_agents(cls, sources: Any) -> Any:
        if not isinstance(sources, dict):
            return sources
        return {name: {"agent": name} | (s or {}) if isinstance(s or {}, dict) else s for name, s in sources.items()}

    @model_validator(mode="after")
    def _one_process(self) -> "TrainerConfig":
        if self.replicas > 1:
            raise ValueError("a trainer is one process, so replicas must be 1")
        return self
