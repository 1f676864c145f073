"""Claude, or any model at an endpoint that speaks Anthropic's Messages API."""

import os
from typing import Annotated, ClassVar
from urllib.parse import quote

from pydantic import Field, PositiveInt, SecretStr

from models_servers.hosted.endpoint import EndpointConfig, EndpointModel
from models_servers.hosted.replies import MessagesReply
from models_servers.hosted.upstream import Endpoint, Upstream
from models_servers.server import Caller
from ng_core.config.schema import Count, Operational, Url
from ng_core.jsontext import Json
from ng_core.protocol.apis import to_messages
from ng_core.protocol.apis.bodies import without
from ng_core.protocol.apis.messages import CountTokensRequest, TokenCount
from ng_core.protocol.body import Body
from ng_core.protocol.error_types import ErrorType
from ng_core.protocol.errors import MeshError

_ANTHROPIC = "https://api.anthropic.com"
_VERSION = "2023-06-01"


class AnthropicConfig(EndpointConfig):
    """The model is behind Anthropic's Messages API, as Claude is. It gives no token ids, so it can't be trained."""

    aliases: ClassVar[dict[str, str]] = {"model": "model_name"}

    base_url: Url = Field(
        default=_ANTHROPIC,
        description="The endpoint, with or without `/v1`. Left out, it is `ANTHROPIC_BASE_URL`, and only then the "
        "default.",
    )
    api_key: SecretStr | None = Field(
        default=None,
        description="The endpoint's key. Unset, it is `ANTHROPIC_API_KEY`, which goes only to `ANTHROPIC_BASE_URL`, or "
        "without that to Anthropic.",
    )
    default_headers: dict[str, SecretStr] = Field(
        default_factory=dict,
        description="Headers that are added to every request, such as `anthropic-beta`. Their values are never shown.",
    )
    max_new_tokens: Count | None = Field(
        default=None,
        description="The longest reply to a request that sets no limit. Unset, it is the most that the endpoint lists "
        "for the model.",
    )
    extra_body: Json = Field(
        default_factory=dict,
        description="Fields that are added to every request and win over its own, as in "
        "`{thinking: {type: adaptive}}`.",
    )
    answers_as: Annotated[str | None, Operational] = Field(
        default=None,
        description="For a judge whose `model_name` is a gateway's alias: the name in its replies. Unset, a judge that "
        "answers under another name stops the run.",
    )

    @classmethod
    def fallbacks(cls, fields: Json, variables: Json) -> Json:
        environment_url = os.environ.get("ANTHROPIC_BASE_URL")
        found = {"model_name": variables.get("policy_model_name"), "base_url": environment_url}
        # A key is sent only to the endpoint that it was meant for.
        meant_for = environment_url or _ANTHROPIC
        if _api_url(str(fields.get("base_url") or meant_for)) == _api_url(meant_for):
            found["api_key"] = os.environ.get("ANTHROPIC_API_KEY")
        return {name: value for name, value in found.items() if value and name not in fields}


class _ModelInfo(Body):
    max_tokens: PositiveInt | None = None


class AnthropicModel(EndpointModel):
    config: AnthropicConfig
    _listed_limit: int | None = None

    def connect(self) -> Upstream:
        config = self.config
        self.answers_as = config.answers_as
        headers = {"anthropic-version": _VERSION}
        if config.api_key:
            headers["x-api-key"] = config.api_key.get_secret_value().strip()
        headers |= {name.lower(): value.get_secret_value() for name, value in config.default_headers.items()}
        urls = [_api_url(config.base_url)]
        return config.upstream(self, urls, None, headers, key_sources="api_key or ANTHROPIC_API_KEY")

    async def chat(self, request: Json, caller: Caller) -> Json:
        body = self._body(request, caller)
        if "max_tokens" not in body:
            body["max_tokens"] = self.config.max_new_tokens or await self._longest_reply(caller)
        message = await self.upstream.retrying(lambda to: to.call("messages", body, MessagesReply), caller.rollout)
        return to_messages.reply(message, self.config.model_name)

    async def count_tokens(self, request: Json, caller: Caller) -> int:
        counted = {"model", *CountTokensRequest.model_fields}
        body = {name: value for name, value in self._body(request, caller).items() if name in counted}
        path = "messages/count_tokens"
        reply = await self.upstream.retrying(lambda to: to.call(path, body, TokenCount), caller.rollout)
        return int(reply["input_tokens"])

    def _body(self, request: Json, caller: Caller) -> Json:
        """A caller of this very API keeps what translation loses, such as signed thoughts and marks for the cache."""
        as_sent = without(caller.messages_request or {}, "stream")
        return to_messages.request(request) | as_sent | self.config.extra_body

    async def _longest_reply(self, caller: Caller) -> int:
        """The API wants a limit, and one of our own choosing would cut replies that the model could finish."""
        if not self._listed_limit:
            self._listed_limit = await self.upstream.retrying(self._limit_listed_at, caller.rollout)
        return self._listed_limit

    async def _limit_listed_at(self, endpoint: Endpoint) -> int:
        name = self.config.model_name
        advice = f"check the name, or set {self.context.key}.max_new_tokens"
        try:
            info = await endpoint.call(f"models/{quote(name, safe='')}", None, _ModelInfo)
        except MeshError as error:
            if error.type == ErrorType.UPSTREAM_NOT_FOUND:
                error.message = f"the endpoint does not list '{name}'; {advice}. {error.message}"
            raise
        if not info.get("max_tokens"):
            raise MeshError(ErrorType.BAD_CONFIG, f"the endpoint lists no limit for the replies of '{name}'; {advice}")
        return int(info["max_tokens"])


def _api_url(base_url: str) -> str:
    base, mark, query = base_url.partition("?")
    return f"{base.rstrip('/').removesuffix('/v1')}/v1{mark}{query}"
