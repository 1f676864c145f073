"""The combinations of a trainer's fields, and of the servers around it, that can't work. No I/O."""

from collections.abc import Iterator, Mapping

from ng_core.config.capabilities import Capability
from ng_core.config.schema import AgentRef, ModelRef, OpaqueConfig, ServerConfig
from ng_core.config.servers import references_of
from ng_core.config.tree import KeyPath
from trainer_server.backends.megatron.config import megatron_conflicts
from trainer_server.backends.tinker.conflicts import tinker_conflicts, unscorable
from trainer_server.config import TrainerConfig
from trainer_server.data.config import SourceConfig, SourceOptions
from trainer_server.data.trainable import untrainable
from trainer_server.objectives.advantages import GAE, NEED_A_GROUP

_LANGUAGE_FIELDS = (
    *("turn_discount", "kl_coefficient", "kl_estimator", "average", "mini_batches", "freeze_vision_tower"),
    *("activation_checkpointing", "micro_batch_tokens", "feedback"),
    *("compile", "max_logprob_gap", "critic", "overlong_penalty", "mask_cut_replies", "reward_coefficient"),
)
_LARGE_MODEL_FIELDS = ("lora", "dtype", "ranks", "nodes", "collocated")
_ROLLOUT_FIELDS = (
    *SourceOptions.model_fields,
    *("groups_per_step", "max_staleness", "max_refills", "flat_task_rate", "check"),
)
_REINFORCEMENT_FIELDS = (
    *("advantage", "critic", "overlong_penalty", "mask_cut_replies", "reward_coefficient", "turn_discount", "teacher"),
    *("clip_low", "clip_high", "dual_clip", "kl_coefficient", "entropy_coefficient", "mini_batches", "feedback"),
    *("group_size", "groups_per_step", "max_staleness", "max_refills", "flat_task_rate"),
)
_USE_AN_ENGINE = "use transformers_model, sglang_model, or vllm_model with a tokenizer"
_NOT_EMBODIED = "is for language models, and does not apply with `embodied`"


def conflicts(config: TrainerConfig, servers: Mapping[str, ServerConfig]) -> Iterator[tuple[KeyPath, str]]:
    policy = config.model_server.name
    known = policy in servers and not isinstance(servers[policy], OpaqueConfig)
    capabilities = servers[policy].declared_capabilities() if known else set()
    gives_actions = Capability.GIVES_ACTIONS in capabilities
    if known and (problem := policy_problem(config, gives_actions, Capability.IS_VLA in capabilities)):
        yield ("embodied",), problem
        return
    if known and config.vla:
        if config.vla.trains == "expert" and Capability.HAS_ACTION_EXPERT not in capabilities:
            yield ("vla", "trains"), f"'{policy}' samples tokens, and has no action expert"
        if servers[policy].field_values().get("weights"):
            yield ("model_server",), f"the `weights` of '{policy}' are for evaluating; to go on, set from_checkpoint"
    yield from _misfits(config)
    yield from _idle_fields(config)
    if config.backend == "megatron":
        changed = config.model_dump(exclude_defaults=True)
        yield from megatron_conflicts(config.megatron, config.ranks * config.nodes, changed)
    yield from tinker_conflicts(config, servers.get(policy))
    if policy in servers and servers[policy].gives_token_ids() is False:
        yield ("model_server",), f"'{policy}' gives no token ids, so it can't be trained; {_USE_AN_ENGINE}"
    ours = servers[policy] if policy in servers and not servers[policy].url else None
    if config.weight_sync == "broadcast" and ours and Capability.TAKES_BROADCASTS not in capabilities:
        yield ("weight_sync",), f"only sglang_model takes weights by broadcast, and '{policy}' is not one"
    if config.feedback:
        yield from _feedback_conflicts(config, ours)
    elif config.is_supervised:
        yield from _supervised_conflicts(config)
    elif not config.sources:
        yield ("sources",), "there is no agent to train with"
    if config.early_stopping_patience and not config.validate_every:
        yield ("early_stopping_patience",), "needs validations during the run; set validate_every"
    if config.has_ranks and ":" in config.device:
        yield ("device",), "each rank takes its own GPU, so write `cuda` and choose them with CUDA_VISIBLE_DEVICES"
    if not config.embodied and config.mini_batches > config.step_groups:
        size = "reports_per_step" if config.feedback else "groups_per_step"
        yield ("mini_batches",), f"can't be more than {size}, because a mini-batch holds whole groups"
    for name, own in config.sources.items():
        for field, message in _source_conflicts(config, config.source(name), servers):
            yield (("sources", name, field) if field in own.model_fields_set else (field,)), message


def _feedback_conflicts(config: TrainerConfig, policy: ServerConfig | None) -> Iterator[tuple[KeyPath, str]]:
    if policy and policy.gives_token_ids() and Capability.SERVES_EDITORS not in policy.declared_capabilities():
        fix = f"+{config.model_server.name}.keep_completions=10000"
        yield ("feedback",), f"needs the policy's server to keep the tokens of its completions; set {fix}"
    if config.advantage in NEED_A_GROUP:
        yield ("advantage",), "needs a group, and a report stands alone; use reinforce_plus_plus or raw"
    if config.advantage == "reinforce_plus_plus" and config.step_groups == 1:
        yield ("feedback",), "reports_per_step must be at least 2, because reinforce_plus_plus compares them"
    given = config.model_dump(include=set(_ROLLOUT_FIELDS), exclude_defaults=True)
    if config.sources:
        given["sources"] = config.sources
    for name in given:
        yield (name,), "is about rollouts, and with `feedback` the trainer learns from reports alone"


def _supervised_conflicts(config: TrainerConfig) -> Iterator[tuple[KeyPath, str]]:
    if not config.train_fpath:
        what = "preference pairs" if config.loss == "dpo" else "chats"
        yield ("train_fpath",), f"must name the {what} that {config.loss} learns from"
    for name in config.model_dump(include=set(_REINFORCEMENT_FIELDS), exclude_defaults=True):
        yield (name,), f"is about learning from rollouts, which {config.loss} does not do"
    for name, source in config.sources.items():
        for field in source.model_fields_set & {"train_fpath", "teacher"}:
            yield ("sources", name, field), f"has no effect, because with {config.loss} a source only validates"


def _idle_fields(config: TrainerConfig) -> Iterator[tuple[KeyPath, str]]:
    """Fields that do nothing without another."""
    has_teacher = any(config.source(name).teacher for name in config.sources)
    needs = {
        "batch_size": (config.is_supervised, "`loss: sft` or `dpo`; rollouts have groups_per_step"),
        "megatron": (config.backend == "megatron", "`backend: megatron`"),
        "dpo_beta": (config.loss == "dpo", "`loss: dpo`"),
        "critic": (config.advantage == GAE, "`advantage: gae`"),
        "average_length": (config.average == "constant", "`average: constant`"),
        "teacher_coefficient": (has_teacher, "a teacher"),
        "min_learning_rate": (config.learning_rate_schedule != "constant", "a falling learning_rate_schedule"),
    }
    for name in config.model_dump(include=set(needs), exclude_defaults=True):
        is_met, condition = needs[name]
        if not is_met:
            yield (name,), f"applies only with {condition}"


def _teacher_problem(config: TrainerConfig, source: SourceConfig, servers: Mapping[str, ServerConfig]) -> str | None:
    if not source.teacher:
        return (
            None if config.reward_coefficient else "is needed, because with reward_coefficient 0 nothing else teaches"
        )
    key = source.teacher.name
    if config.embodied:
        return _NOT_EMBODIED
    if config.advantage == GAE:
        return "can't be combined with the advantage gae, whose values know only the reward"
    if key == config.model_server.name:
        return "must be another model server than the policy's"
    if key in servers and servers[key].gives_token_ids() is False:
        return f"'{key}' does not work on token ids; {_USE_AN_ENGINE}"
    return None


def policy_problem(config: TrainerConfig, gives_actions: bool, is_vla: bool) -> str | None:
    if is_vla and not config.vla:
        return f"'{config.model_server.name}' is a vla_model, so the trainer needs `vla: true` or that block"
    if config.vla and not is_vla:
        return f"the trainer has `vla`, but '{config.model_server.name}' is no vla_model"
    if gives_actions == bool(config.embodied):
        return None
    if gives_actions:
        return f"'{config.model_server.name}' gives actions, so the trainer needs `embodied: true` or that block"
    return f"the trainer is `embodied`, but '{config.model_server.name}' is no action_model"


def _misfits(config: TrainerConfig) -> Iterator[tuple[KeyPath, str]]:
    """Fields that would do nothing for this kind of policy."""
    changed = config.model_dump(exclude_defaults=True, include={*_LANGUAGE_FIELDS, *_LARGE_MODEL_FIELDS, "embodied"})
    if not config.embodied:
        if config.advantage == GAE and config.reward_coefficient != 1:
            yield ("reward_coefficient",), "has no effect with gae, whose advantages are whitened"
        if config.threads:
            yield ("threads",), "applies only with `embodied`; a language model follows OMP_NUM_THREADS"
        return
    yield from (((name,), _NOT_EMBODIED) for name in _LANGUAGE_FIELDS if name in changed)
    for name in () if config.vla else changed.keys() & _LARGE_MODEL_FIELDS:
        yield (name,), "is for language models and a vla_model, and does not apply to an action_model"
    if config.vla and config.dtype == "float16":
        yield ("dtype",), "a vla_model trains in bfloat16 or float32"
    if config.vla and config.model_name:
        yield ("model_name",), "only trained tensors go to a vla_model, so the trainer must load the policy's own model"
    if config.is_supervised or config.loss == "gspo":
        yield ("loss",), f"{config.loss} {_NOT_EMBODIED}"
    for name in ("discount", "gae_lambda", "value_coefficient"):
        if config.advantage != GAE and name in changed["embodied"]:
            yield ("embodied", name), f"applies only with the advantage gae, not {config.advantage}"


def _playing_agents(key: str, servers: Mapping[str, ServerConfig]) -> dict[str, ServerConfig]:
    """Return the agent itself, or those that it hands its rows on to."""
    keys = [key]
    if key in servers and servers[key].routing() is not None:
        references = references_of(servers[key]).values()
        keys = [reference.name for reference in references if isinstance(reference, AgentRef)]
    return {name: servers[name] for name in keys if name in servers}


def _what_needs_a_group(config: TrainerConfig) -> str | None:
    if config.max_refills:
        return "max_refills"
    if config.flat_task_rate < 1:
        return "flat_task_rate"
    learns_from_rewards = config.reward_coefficient and not config.is_supervised
    return config.advantage if learns_from_rewards and config.advantage in NEED_A_GROUP else None


def _source_conflicts(
    config: TrainerConfig, source: SourceConfig, servers: Mapping[str, ServerConfig]
) -> Iterator[tuple[str, str]]:
    policy = config.model_server.name
    for key, agent in _playing_agents(source.agent.name, servers).items():
        model = references_of(agent).get(("model_server",))
        if isinstance(model, ModelRef) and model.name != policy:
            yield "agent", f"'{key}' samples from '{model.name}', not from the policy, '{policy}'"
        if not agent.scores_rollouts():
            yield "agent", f"'{key}' has no resources_server or no model_server, so it can't score rollouts"
        if config.advantage != GAE and Capability.CUTS_EPISODES in agent.declared_capabilities():
            yield "agent", f"'{key}' cuts episodes at rollout_steps, but {config.advantage} needs whole ones"
    if source.group_size == 1 and (needs := _what_needs_a_group(config)):
        yield "group_size", f"must be at least 2, because {needs} compares the rollouts of one task"
    if problem := _teacher_problem(config, source, servers):
        yield "teacher", problem
    prompt = source.max_prompt_tokens
    window = servers[policy].context_limit() if policy in servers else None
    for name, limit in (("max_sequence_tokens", source.max_sequence_tokens), (f"{policy}.max_model_len", window)):
        if prompt and limit is not None and prompt >= limit:
            yield "max_prompt_tokens", f"must be below {name} ({limit}), or there is no room for a reply"
    if (not config.is_supervised and (problem := untrainable(source.sampling))) or (
        not config.is_supervised and config.backend == "tinker" and (problem := unscorable(source.sampling))
    ):
        yield "responses_create_params", problem
    elif config.embodied:
        for name, value in source.sampling.items():
            if (name, value) != ("temperature", 1):
                yield "responses_create_params", f"{name} {_NOT_EMBODIED}"
        for name in ("max_prompt_tokens", "max_sequence_tokens"):
            if getattr(source, name):
                yield name, _NOT_EMBODIED
