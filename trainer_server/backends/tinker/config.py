"""The trainer's `tinker` block, and the adapter that its `lora` block means there."""

from typing import Annotated, Any, Literal

from pydantic import Field, SecretStr

from ng_core.config.schema import Positive, Section
from ng_core.interop.tinker.access import ServiceUrl, access_fallbacks, access_in, is_same_service
from ng_core.jsontext import Json
from trainer_server.policy_config import Lora

ATTENTION = frozenset({"q_proj", "k_proj", "v_proj", "o_proj"})
MLP = frozenset({"gate_proj", "up_proj", "down_proj"})
_HOUR = 3600
_YEAR = 365 * 24 * _HOUR


class TinkerSettings(Section):
    """These fields apply with `backend: tinker`."""

    base_url: ServiceUrl | None = Field(
        default=None,
        description="The service: `public` or a URL. Unset, it is the policy's, or `TINKER_BASE_URL` for a policy "
        "that is given by `url`.",
    )
    api_key: SecretStr | None = Field(
        default=None, description="The service's key. Unset, it is the policy's, if that uses the same service."
    )
    dialect: Literal["standard", "skyrl_jax"] = Field(
        default="standard",
        description="`skyrl_jax` is for SkyRL's server with its JAX back end, which averages losses that Tinker sums.",
    )
    checkpoint_ttl: Annotated[int, Field(ge=_HOUR, le=10 * _YEAR)] | None = Field(
        default=None,
        description="Seconds, at least 3,600, after which the service deletes a checkpoint. Unset, one stays until "
        "the run prunes it. The weights of `final/` always stay.",
    )
    timeout: Positive = Field(
        default=3600, description="Seconds for one call, with its wait at the service and the SDK's retries."
    )


def with_access(block: Json, policy: Any) -> Json:
    """Fill a `tinker` block with the service and key of the policy's block in the config, or the environment's."""
    theirs = access_in(_sampler_fields(policy))
    ours = access_in(block)
    if "base_url" in ours and not is_same_service(
        ours["base_url"], (theirs | access_fallbacks(theirs)).get("base_url")
    ):
        theirs = {}
    access = theirs | ours
    return {name: value for name, value in block.items() if name != "api_key"} | access | access_fallbacks(access)


def adapted_layers(lora: Lora) -> frozenset[str]:
    return ATTENTION | MLP if lora.target_modules == "all-linear" else frozenset(lora.target_modules)


def _sampler_fields(server: Any) -> Json:
    """A server's block holds its kind, which holds its implementation. It has not been checked yet."""
    for _ in range(2):
        inner = list(server.values()) if isinstance(server, dict) else []
        server = inner[0] if len(inner) == 1 else None
    return server if isinstance(server, dict) else {}
