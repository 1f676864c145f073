"""What all models that are called over HTTP share: their limits, and the check that the named model answers."""

from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager
from typing import Annotated, Any
from urllib.parse import urlsplit

from pydantic import Field, SecretStr

from models_servers.hosted.names import is_proof, is_same_model, other_model
from models_servers.hosted.replies import ModelsReply
from models_servers.hosted.upstream import Endpoint, Upstream
from models_servers.server import Caller, ModelConfig, ModelServer
from ng_core.config.schema import Operational, Positive
from ng_core.jsontext import Json
from ng_core.protocol.error_types import ErrorType
from ng_core.protocol.errors import MeshError, UsageError


class EndpointConfig(ModelConfig):
    """These fields apply to any model that is called over HTTP."""

    requests_per_minute: Annotated[Positive | None, Operational] = Field(
        default=None,
        description="The most calls in a minute, retries included. They are spaced evenly and shared among the "
        "replicas. Unset, there is no limit.",
    )
    timeout: Annotated[Positive, Operational] = Field(
        default=600, description="Seconds for one attempt, not counting its wait in the queue."
    )
    max_retries: Annotated[int, Field(ge=0), Operational] = Field(
        default=5, description="Further attempts after an outage, a rate limit or an unusable reply."
    )

    def upstream(
        self, server: ModelServer, urls: list[str], key: SecretStr | None, headers: Json, **options: Any
    ) -> Upstream:
        bearer = key.get_secret_value().strip() if key else ""
        if bearer and any("@" in urlsplit(url).netloc for url in urls):
            raise UsageError(
                "the base URL holds a user name or password, and there is an API key too; keep one of them"
            )
        if bearer:
            headers = headers | {"Authorization": f"Bearer {bearer}"}
        rate = self.requests_per_minute and self.requests_per_minute / self.replicas
        return Upstream(urls, headers, self.timeout, self.max_retries, rate, server.ledger, server.context, **options)


class EndpointModel(ModelServer):
    """Replies are fetched whole, so that they can be retried; a streamed one is sent on when it is complete."""

    # The name that the user expects in replies, where it can't be told from the model's.
    answers_as: str | None = None
    _listed_models: list[str] | None = None

    def connect(self) -> Upstream:
        raise NotImplementedError

    @asynccontextmanager
    async def lifespan(self) -> AsyncIterator[None]:
        async with super().lifespan(), aclosing(self.connect()) as self.upstream:
            yield

    async def responses(self, request: Json, caller: Caller) -> Json:
        reply = await self.fetch_response(request, caller)
        if caller.named_model_only and (other := await self._answered_instead(str(reply["model"]), caller)):
            self.ledger.add(caller.rollout.run, reply.get("usage"), failed=True)
            raise MeshError(ErrorType.BAD_CONFIG, self._describe_mix_up(other, str(reply["model"])), status=502)
        return reply

    async def fetch_response(self, request: Json, caller: Caller) -> Json:
        return await super().responses(request, caller)

    async def _answered_instead(self, replied: str, caller: Caller) -> str | None:
        named = self.config.model_name
        if self.answers_as:
            return None if is_same_model(self.answers_as, replied) else replied
        if is_proof(named, replied):
            return None
        if self._listed_models is None:
            self._listed_models = await self.upstream.retrying(_models_at, caller.rollout)
        return other_model(named, replied, self._listed_models)

    def _describe_mix_up(self, other: str, replied: str) -> str:
        key = self.context.key
        named = self.config.model_name
        return (
            f"'{named}' was asked for, but the endpoint answers with '{other}'. Set {key}.base_url to one that serves "
            f"'{named}', or name the model that it has. If they are the same model, set {key}.answers_as to '{replied}'"
        )


async def _models_at(endpoint: Endpoint) -> list[str]:
    """The names that an endpoint lists. Not all have such a list, or show it to every key."""
    try:
        reply = await endpoint.call("models", None, ModelsReply)
    except MeshError as error:
        if error.type == ErrorType.UPSTREAM_UNAVAILABLE:
            raise
        return []
    return [model["id"] for model in reply["data"]]
