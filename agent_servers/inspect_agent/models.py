"""Makes every model that a task asks for one of our model servers. It changes Inspect in the whole process.

A task may ask for its models while it loads, before there is a rollout. So a model looks up its URL at each call.
"""

from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from inspect_ai._util.registry import registry_find, registry_info, registry_unqualified_name
from inspect_ai.model import Model, ModelOutput, _model, get_model, modelapi
from inspect_ai.model._providers.openai_compatible import OpenAICompatibleAPI
from inspect_ai.model._registry import modelapi_register
from inspect_ai.scorer import _model as model_scorers

from agent_servers.inspect_agent.runner import Order
from ng_core.protocol.error_types import ErrorType
from ng_core.protocol.errors import MeshError

POLICY = "rollmesh/policy"
_GRADER = "grader"
_WITHOUT_A_SERVICE = ("mockllm", "none")
# Inspect's names for the sampling settings, where they are not ours.
_SETTINGS = {"max_output_tokens": "max_tokens", "stop": "stop_seqs", "reasoning": "reasoning_effort"}
# The rollout's own timeout comes first.
_CALL_SECONDS = 7 * 24 * 3600


@dataclass
class Playing:
    """The rollout of this process."""

    order: Order | None = None
    # They are kept here because a task may catch the exception and give a score of 0.
    failures: list[MeshError] = field(default_factory=list)


playing = Playing()
# The name of the scorer that is at work.
scoring = ContextVar[str | None]("scoring", default=None)
_bound_roles = _model.model_roles


class MeshAPI(OpenAICompatibleAPI):  # type: ignore[misc]
    def __init__(self, model_name: str, config: Any, part: str | None = None, **_: Any) -> None:
        self._part = part or model_name
        options = {"strict_tools": False, "client_timeout": _CALL_SECONDS, "max_retries": 0}
        super().__init__(model_name, "http://127.0.0.1:0", "unused", config, service="rollmesh", **options)

    async def generate(self, input: Any, tools: Any, tool_choice: Any, config: Any) -> Any:
        # Left to itself, Inspect has the policy grade its own answer, and those tokens would be trained on.
        if self._part == "policy" and scoring.get():
            return await get_model(role=_GRADER).api.generate(input, tools, tool_choice, config)
        order = playing.order
        if order and self._part == "policy":
            self.client.base_url = order.policy_url
            config = config.model_copy(update={_SETTINGS.get(name, name): None for name in order.settings})
        elif order and self._part in order.other_urls:
            self.client.base_url = order.other_urls[self._part]
        else:
            message = f"the task calls '{self._part}'; name its model server, as in "
            playing.failures.append(MeshError(ErrorType.BAD_CONFIG, f"{message}`other_models: {{{self._part}: KEY}}`"))
            raise playing.failures[-1]
        return await super().generate(input, tools, tool_choice, config)

    def should_retry(self, error: BaseException) -> bool:
        """These ask us to come back. A model server has already retried anything else."""
        return getattr(error, "status_code", None) in (429, 503)

    def handle_bad_request(self, error: Any) -> Any:
        """Inspect would put the error's text in the model's mouth, where a scorer might find the answer in it."""
        if error.type == ErrorType.CONTEXT_LENGTH_EXCEEDED:
            return ModelOutput.from_content(self.model_name, "", stop_reason="model_length")
        return error

    async def count_text_tokens(self, text: str) -> int:
        """Inspect's own estimate downloads a vocabulary from OpenAI."""
        return len(text) // 3 + 1


class _EveryRole(dict[str, Any]):
    """Inspect gives a role that has no model to the policy. Here each role has a model."""

    def get(self, role: str, default: Any = None) -> Any:
        bound = super().get(role)
        if isinstance(bound, list):
            return bound
        return get_model(f"rollmesh/{role}", config=bound.config if isinstance(bound, Model) else None)


def replace_providers() -> None:
    providers = [registry_info(found) for found in registry_find(lambda info: info.type == "modelapi")]
    ours = modelapi("rollmesh")(MeshAPI)
    for info in providers:
        if (provider := registry_unqualified_name(info)) not in _WITHOUT_A_SERVICE:
            modelapi_register(partial(_in_place_of, provider, ours), info.name)
    _model.model_roles = model_scorers.model_roles = lambda: _EveryRole(_bound_roles())


def _in_place_of(provider: str, ours: Any, model_name: str, config: Any, **_: Any) -> Any:
    return ours(model_name="other", config=config, part=f"{provider}/{model_name}")
