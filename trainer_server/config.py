"""The trainer's fields, and the combinations that can't work."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field, PlainValidator, field_validator, model_validator

from ng_core.config.schema import (
    AgentRef,
    Count,
    ModelRef,
    OpaqueConfig,
    Operational,
    Positive,
    Section,
    ServerConfig,
    Whole,
    name_or_code,
)
from ng_core.config.settings import TrainSettings
from ng_core.config.tree import KeyPath
from ng_core.datasets.options import DatasetOptions
from ng_core.jsontext import Json
from ng_core.routing import playing_agents
from ng_core.wire import ResponsesParams
from trainer_server.advantages import ESTIMATORS, GAE, NEED_A_GROUP

Weight = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Beta = Annotated[float, Field(ge=0, lt=1)]
Share = Annotated[float, Field(ge=0, le=1)]

_LANGUAGE_FIELDS = (
    *("turn_discount", "kl_coefficient", "kl_estimator", "average", "mini_batches", "lora", "dtype"),
    *("activation_checkpointing", "micro_batch_tokens", "ranks", "nodes", "collocated", "feedback"),
)
_NOT_EMBODIED = "is for language models, and does not apply with `embodied`"
# A report stands alone, and may be on a completion from several versions ago.
_WITH_FEEDBACK: Json = {"sources": {}, "advantage": "reinforce_plus_plus", "loss": "decoupled_ppo"}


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
    mode: Literal["online", "offline", "disabled"] = "online"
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
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    activation_checkpointing: Annotated[bool | Literal["auto"], Operational] = "auto"
    micro_batch_tokens: Annotated[Count, Operational] = 4096
    weight_sync: Annotated[Literal["auto", "folder", "http", "broadcast"], Operational] = "auto"
    threads: Annotated[Count | None, Operational] = None
    ranks: Annotated[Count, Operational] = 1
    nodes: Annotated[Count, Operational] = 1
    collocated: Annotated[bool, Operational] = False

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

    def conflicts(self, servers: Mapping[str, ServerConfig]) -> Iterator[tuple[KeyPath, str]]:
        policy = self.model_server.name
        known = policy in servers and not isinstance(servers[policy], OpaqueConfig)
        if known and (problem := self.policy_problem(hasattr(servers[policy], "gives_actions"))):
            yield ("embodied",), problem
            return
        yield from self._misfits()
        if policy in servers and servers[policy].gives_token_ids() is False:
            fix = "use transformers_model, sglang_model, or vllm_model with a tokenizer"
            yield ("model_server",), f"'{policy}' gives no token ids, so it can't be trained; {fix}"
        ours = servers[policy] if policy in servers and not servers[policy].url else None
        if self.weight_sync == "broadcast" and ours and not getattr(ours, "takes_broadcasts", False):
            yield ("weight_sync",), f"only sglang_model takes weights by broadcast, and '{policy}' is not one"
        if self.feedback:
            yield from self._feedback_conflicts(ours)
        elif not self.sources:
            yield ("sources",), "there is no agent to train with"
        if self.is_sharded and ":" in self.device:
            yield ("device",), "each rank takes its own GPU, so write `cuda` and choose them with CUDA_VISIBLE_DEVICES"
        if not self.embodied and self.mini_batches > self.step_groups:
            size = "reports_per_step" if self.feedback else "groups_per_step"
            yield ("mini_batches",), f"can't be more than {size}, because a mini-batch holds whole groups"
        for name, own in self.sources.items():
            for field, message in self._source_conflicts(self.source(name), servers):
                yield (("sources", name, field) if field in own.model_fields_set else (field,)), message

    def _feedback_conflicts(self, policy: ServerConfig | None) -> Iterator[tuple[KeyPath, str]]:
        if policy and getattr(policy, "keep_completions", None) == 0:
            fix = f"+{self.model_server.name}.keep_completions=10000"
            yield ("feedback",), f"needs the policy's server to keep the tokens of its completions; set {fix}"
        if self.advantage in NEED_A_GROUP:
            yield ("advantage",), "needs a group, and a report stands alone; use reinforce_plus_plus or raw"
        if self.advantage == "reinforce_plus_plus" and self.step_groups == 1:
            yield ("feedback",), "reports_per_step must be at least 2, because reinforce_plus_plus compares them"
        about_rollouts = (*SourceOptions.model_fields, "groups_per_step", "max_staleness", "max_refills", "check")
        given = self.model_dump(include=set(about_rollouts), exclude_defaults=True)
        for name in [*given, *["sources"] * bool(self.sources)]:
            yield (name,), "is about rollouts, and with `feedback` the trainer learns from reports alone"

    def policy_problem(self, gives_actions: bool) -> str | None:
        if gives_actions == bool(self.embodied):
            return None
        if gives_actions:
            return f"'{self.model_server.name}' gives actions, so the trainer needs `embodied: true` or that block"
        return f"the trainer is `embodied`, but '{self.model_server.name}' is no action_model"

    def _misfits(self) -> Iterator[tuple[KeyPath, str]]:
        """Fields that would do nothing for this kind of policy."""
        changed = self.model_dump(exclude_defaults=True, include={*_LANGUAGE_FIELDS, "embodied"})
        if not self.embodied:
            if self.advantage == GAE:
                yield ("advantage",), "gae needs a value network, which only the policies of `embodied` have"
            if self.threads:
                yield ("threads",), "applies only with `embodied`; a language model follows OMP_NUM_THREADS"
            return
        yield from (((name,), _NOT_EMBODIED) for name in _LANGUAGE_FIELDS if name in changed)
        for name in ("discount", "gae_lambda", "value_coefficient"):
            if self.advantage != GAE and name in changed["embodied"]:
                yield ("embodied", name), f"applies only with the advantage gae, not {self.advantage}"

    def _source_conflicts(self, source: SourceConfig, servers: Mapping[str, ServerConfig]) -> Iterator[tuple[str, str]]:
        policy = self.model_server.name
        for key in getattr(servers.get(source.agent.name), "targets", [source.agent.name]):
            model = getattr(servers.get(key), "model_server", None)
            if isinstance(model, ModelRef) and model.name != policy:
                yield "agent", f"'{key}' samples from '{model.name}', not from the policy, '{policy}'"
            if key in servers and not servers[key].scores_rollouts():
                yield "agent", f"'{key}' has no resources_server or no model_server, so it can't score rollouts"
            if self.advantage != GAE and getattr(servers.get(key), "rollout_steps", None):
                yield "agent", f"'{key}' cuts episodes at rollout_steps, but {self.advantage} needs whole ones"
        if source.group_size == 1 and (self.advantage in NEED_A_GROUP or self.max_refills):
            needs = "max_refills" if self.max_refills else self.advantage
            yield "group_size", f"must be at least 2, because {needs} compares the rollouts of one task"
        prompt, sequence = source.max_prompt_tokens, source.max_sequence_tokens
        window = getattr(servers.get(policy), "max_model_len", None)
        for name, limit in (("max_sequence_tokens", sequence), (f"{policy}.max_model_len", window)):
            if prompt and isinstance(limit, int) and prompt >= limit:
                yield "max_prompt_tokens", f"must be below {name} ({limit}), or there is no room for a reply"
        if problem := untrainable(source.sampling):
            yield "responses_create_params", problem
        elif self.embodied:
            for name in (name for name, value in source.sampling.items() if (name, value) != ("temperature", 1)):
                yield "responses_create_params", f"{name} {_NOT_EMBODIED}"
            for name in filter(lambda name: getattr(source, name), ("max_prompt_tokens", "max_sequence_tokens")):
                yield name, _NOT_EMBODIED


def untrainable(params: Mapping[str, Any]) -> str | None:
    """Why replies that are sampled like this would give a wrong gradient."""
    if (params.get("top_p") or 1) < 1 or (params.get("top_k") or 0) > 0:
        return "top_p and top_k cut the distribution, which the loss does not account for; train with both off"
    if params.get("temperature") == 0:
        return "at temperature 0 nothing is sampled, so there is nothing to learn from"
    if params.get("seed") is not None:
        return "with a request's own seed, all rollouts of a task would be the same"
    return None
