"""A model behind an OpenAI-compatible endpoint, used as text: no tokenizer, and so no token ids."""

import os
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager
from functools import partial
from typing import Annotated, Literal

from pydantic import Field, SecretStr

from models_servers import as_chat, as_responses
from models_servers.hosted_replies import ChatReply, CompletionReply, ResponsesReply
from models_servers.server import Caller, ModelConfig, ModelServer
from models_servers.upstream import Endpoint, Upstream
from ng_core.config.schema import Operational, Positive
from ng_core.errors import MeshError
from ng_core.jsontext import Json

OPENAI = "https://api.openai.com/v1"


class EndpointConfig(ModelConfig):
    """The fields of any model that is called over HTTP."""

    requests_per_minute: Annotated[Positive | None, Operational] = None
    timeout: Annotated[Positive, Operational] = 600
    max_retries: Annotated[int, Field(ge=0), Operational] = 5

    def upstream(self, server: ModelServer, urls: list[str], key: SecretStr | None, headers: Json) -> Upstream:
        if key and (bearer := key.get_secret_value().strip()):
            headers = headers | {"Authorization": f"Bearer {bearer}"}
        rate = self.requests_per_minute and self.requests_per_minute / self.replicas
        return Upstream(urls, headers, self.timeout, self.max_retries, rate, server.ledger, server.context)


def short_block_fallbacks(fields: Json, variables: Json, url_field: str, key_field: str) -> Json:
    """The model, URL and key that a block leaves out: from the `policy_*` variables, else from `OPENAI_*`."""
    environment_url, environment_key = os.environ.get("OPENAI_BASE_URL"), os.environ.get("OPENAI_API_KEY")
    found = {
        "model_name": variables.get("policy_model_name"),
        url_field: variables.get("policy_base_url") or environment_url,
        key_field: variables.get("policy_api_key") or environment_key,
    }
    own_url = str(fields.get(url_field, "")).rstrip("/")
    if own_url and own_url != str(found[url_field] or OPENAI).rstrip("/"):
        # A block that names its own endpoint is never sent a key that was meant for another.
        found[key_field] = environment_key if own_url == (environment_url or OPENAI).rstrip("/") else None
    return {name: value for name, value in found.items() if value and name not in fields}


class HostedModel(ModelServer):
    """Replies are fetched whole, so that they can be retried; a streamed one is sent on when it is complete."""

    # The one API that the endpoint speaks, once that is known.
    only: Literal["responses", "chat"] | None = None
    extra_body: Json

    def connect(self) -> Upstream:
        raise NotImplementedError

    @asynccontextmanager
    async def lifespan(self) -> AsyncIterator[None]:
        async with super().lifespan(), aclosing(self.connect()) as self.upstream:
            yield

    async def responses(self, request: Json, caller: Caller) -> Json:
        return await self.upstream.retrying(partial(self._either_api, "responses", request), caller.rollout)

    async def chat(self, request: Json, caller: Caller) -> Json:
        return await self.upstream.retrying(partial(self._either_api, "chat", request), caller.rollout)

    async def complete(self, request: Json, caller: Caller) -> Json:
        body = request | self.extra_body
        return await self.upstream.retrying(lambda to: to.call("completions", body, CompletionReply), caller.rollout)

    async def _either_api(self, asked: str, request: Json, endpoint: Endpoint) -> Json:
        if self.only:
            return await self._through(self.only, asked, request, endpoint)
        try:
            return await self._through(asked, asked, request, endpoint)
        except MeshError as error:
            if error.type != "upstream_not_found":
                raise
            missing = error
        other: Literal["responses", "chat"] = "chat" if asked == "responses" else "responses"
        await self.upstream.take_turn()
        try:
            reply = await self._through(other, asked, request, endpoint)
        except MeshError as error:
            if error.type == missing.type:
                error.message = f"{missing.message}; and {error.message}"
            raise
        # Only now: a wrong model name gives a 404 too.
        self.only = other
        return reply

    async def _through(self, api: str, asked: str, request: Json, endpoint: Endpoint) -> Json:
        """Send a request that came in as `asked` through the endpoint's `api`."""
        if api == "chat":
            body = (request if asked == api else as_chat.request(request)) | self.extra_body
            reply = await endpoint.call("chat/completions", body, ChatReply)
            return reply if asked == api else as_responses.reply(reply, request)
        body = (request if asked == api else as_responses.request(request)) | self.extra_body
        reply = as_responses.with_required_fields(await endpoint.call("responses", body, ResponsesReply), body)
        written, limit = (reply.get("usage") or {}).get("output_tokens"), body.get("max_output_tokens")
        if reply.get("status") != "incomplete" and isinstance(written, int) and limit and written >= limit:
            # Some servers say "completed" of a reply that they cut.
            reply |= {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        return reply if asked == api else as_chat.reply(reply)
