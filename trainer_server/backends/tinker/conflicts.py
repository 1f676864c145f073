"""What Tinker can't do, as far as a config shows it. No I/O."""

from collections.abc import Iterator

from ng_core.config.capabilities import Capability
from ng_core.config.schema import OpaqueConfig, ServerConfig
from ng_core.config.tree import KeyPath
from ng_core.interop.tinker.access import PUBLIC_URL
from ng_core.jsontext import Json
from trainer_server.backends.tinker.config import ATTENTION, MLP, adapted_layers
from trainer_server.config import TrainerConfig
from trainer_server.objectives.advantages import GAE
from trainer_server.policy_config import Lora

_ON_ITS_MACHINES = "has no effect with `backend: tinker`, which computes on the service's machines"
_ONLY_LOGPROBS = "Tinker returns only the log-probs of given tokens"
_REFUSED = dict.fromkeys(
    ("device", "dtype", "activation_checkpointing", "micro_batch_tokens", "compile", "ranks", "nodes", "collocated"),
    _ON_ITS_MACHINES,
) | {
    "embodied": "needs `backend: torch`, because Tinker has only language models",
    "entropy_coefficient": f"needs the whole distribution, and {_ONLY_LOGPROBS}",
    "feedback": "needs log-probs at each editor's own temperature, and Tinker computes them only at 1",
    "freeze_vision_tower": "has no effect with `backend: tinker`, which is sent no pictures",
    "model_name": "can't be set with `backend: tinker`, which trains the policy's model_name",
    "weight_sync": "has no effect with `backend: tinker`, whose sampler is only told the path of the weights",
}


def tinker_conflicts(config: TrainerConfig, policy: ServerConfig | None) -> Iterator[tuple[KeyPath, str]]:
    is_on_tinker = policy is not None and Capability.SAMPLES_ON_TINKER in policy.declared_capabilities()
    if policy and not isinstance(policy, OpaqueConfig) and (problem := sampler_problem(config, is_on_tinker)):
        yield ("backend",), problem
        return
    if config.backend != "tinker":
        if config.model_dump(include={"tinker"}, exclude_defaults=True):
            yield ("tinker",), "applies only with `backend: tinker`"
        return
    for name in config.model_dump(include=set(_REFUSED), exclude_defaults=True):
        yield (name,), _REFUSED[name]
    if not config.tinker.base_url:
        yield ("tinker", "base_url"), "must name the service, as `public` or a URL, since the policy's block does not"
    sampler = policy.field_values() if policy and is_on_tinker else {}
    # Another address may lead to the same service, but the public one has only one.
    if sampler and (sampler["base_url"] == PUBLIC_URL) != (config.tinker.base_url == PUBLIC_URL):
        yield ("tinker", "base_url"), f"must be the service that the policy samples at, which is {sampler['base_url']}"
    if sampler.get("weights"):
        fix = "to go on from a checkpoint, set from_checkpoint instead"
        yield ("model_server",), f"'{config.model_server.name}' has `weights`, which can only be sampled from; {fix}"
    if config.advantage == GAE:
        yield ("advantage",), f"gae needs a value head, and {_ONLY_LOGPROBS}"
    yield from _lora_conflicts(config.lora)
    if config.tinker.dialect == "skyrl_jax":
        yield from _skyrl_jax_conflicts(config)


def sampler_problem(config: TrainerConfig, samples_on_tinker: bool) -> str | None:
    key = config.model_server.name
    if samples_on_tinker == (config.backend == "tinker"):
        return None
    if samples_on_tinker:
        return f"'{key}' samples on Tinker, which takes no weights from elsewhere, so write `backend: tinker`"
    return f"`backend: tinker` leaves the weights at Tinker, so '{key}' must be a tinker_model"


def unscorable(params: Json) -> str | None:
    """Why Tinker could not give the log-probs under which such a request's tokens are drawn."""
    if params.get("temperature") not in (None, 1):
        return "Tinker computes log-probs only at temperature 1, so training must sample at that"
    if (params.get("top_p") or 1) < 1 or (params.get("top_k") or 0) > 0:
        return "Tinker computes log-probs only over the whole vocabulary, so training can't use top_p or top_k"
    has_format = ((params.get("text") or {}).get("format") or {}).get("type", "text") != "text"
    if has_format or params.get("tool_choice") not in (None, "auto", "none"):
        return "Tinker takes no grammar, so it can't enforce a format or a tool_choice"
    return None


def _lora_conflicts(lora: Lora | None) -> Iterator[tuple[KeyPath, str]]:
    if not lora:
        yield ("lora",), "must be `true` or a block, because Tinker trains only LoRA adapters"
        return
    if lora.alpha != Lora().alpha:
        yield ("lora", "alpha"), "has no effect, because Tinker takes no alpha"
    if adapted_layers(lora) not in (ATTENTION, MLP, ATTENTION | MLP):
        groups = " or of ".join(", ".join(sorted(layers)) for layers in (ATTENTION, MLP))
        yield ("lora", "target_modules"), f"on Tinker must be all of {groups}, or both"


def _skyrl_jax_conflicts(config: TrainerConfig) -> Iterator[tuple[KeyPath, str]]:
    if config.max_staleness:
        why = "it samples by loading weights over those that it trains, which would undo updates"
        yield ("max_staleness",), f"must be 0 on SkyRL's JAX back end: {why}"
    if config.max_grad_norm and config.model_dump(include={"max_grad_norm"}, exclude_defaults=True):
        yield ("max_grad_norm",), "has no effect on SkyRL's JAX back end, which never clips"
