"""Any OpenAI-compatible endpoint, whether it speaks the Responses API, Chat Completions or both."""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Annotated, ClassVar, Literal

from pydantic import Field, SecretStr

from models_servers import as_chat, as_responses
from models_servers.server import ModelConfig, ModelServer
from ng_core.config.schema import Operational, Positive, Url
from ng_core.errors import MeshError
from ng_core.jsontext import Json
from ng_core.rollout import Rollout

OPENAI = "https://api.openai.com/v1"


class OpenAIConfig(ModelConfig):
    aliases: ClassVar[dict[str, str]] = {
        "openai_model": "model_name",
        "model": "model_name",
        "base_url": "openai_base_url",
        "api_key": "openai_api_key",
    }

    openai_base_url: Url = OPENAI
    openai_api_key: SecretStr | None = None
    openai_default_headers: dict[str, SecretStr] = Field(default_factory=dict)
    api: Literal["auto", "responses", "chat"] = "auto"
    extra_body: Json = Field(default_factory=dict)
    drop_input_reasoning_items: bool = False
    requests_per_minute: Annotated[Positive | None, Operational] = None
    timeout: Annotated[Positive, Operational] = 600
    max_retries: Annotated[int, Field(ge=0), Operational] = 5

    @classmethod
    def fallbacks(cls, fields: Json, variables: Json) -> Json:
        environment_url, environment_key = os.environ.get("OPENAI_BASE_URL"), os.environ.get("OPENAI_API_KEY")
        found = {
            "model_name": variables.get("policy_model_name"),
            "openai_base_url": variables.get("policy_base_url") or environment_url,
            "openai_api_key": variables.get("policy_api_key") or environment_key,
        }
        own_url = str(fields.get("openai_base_url", "")).rstrip("/")
        if own_url and own_url != str(found["openai_base_url"] or OPENAI).rstrip("/"):
            # A block that names its own endpoint is never sent a key that was meant for another.
            found["openai_api_key"] = environment_key if own_url == (environment_url or OPENAI).rstrip("/") else None
        return {name: value for name, value in found.items() if value and name not in fields}


class OpenAIModel(ModelServer):
    config: OpenAIConfig

    @asynccontextmanager
    async def lifespan(self) -> AsyncIterator[None]:
        from models_servers.upstream import Upstream

        config = self.config
        headers = {name: value.get_secret_value() for name, value in config.openai_default_headers.items()}
        if key := config.openai_api_key and config.openai_api_key.get_secret_value().strip():
            headers["Authorization"] = f"Bearer {key}"
        rate = config.requests_per_minute and config.requests_per_minute / config.replicas
        self.upstream = Upstream(
            config.openai_base_url, headers, config.timeout, config.max_retries, rate, self.ledger, self.context
        )
        # The one API that the endpoint speaks, once that is known.
        self.only: str | None = None if config.api == "auto" else config.api
        try:
            yield
        finally:
            await self.upstream.close()

    async def responses(self, request: Json, rollout: Rollout) -> Json:
        if self.config.drop_input_reasoning_items and isinstance(request["input"], list):
            request["input"] = [item for item in request["input"] if item.get("type") != "reasoning"]
        return await self.upstream.retrying(lambda: self._either_api("responses", request), rollout)

    async def chat(self, request: Json, rollout: Rollout) -> Json:
        return await self.upstream.retrying(lambda: self._either_api("chat", request), rollout)

    async def _either_api(self, asked: str, request: Json) -> Json:
        if self.only:
            return await self._through(self.only, asked, request)
        try:
            return await self._through(asked, asked, request)
        except MeshError as error:
            if error.type != "upstream_not_found":
                raise
            missing = error
        other = "chat" if asked == "responses" else "responses"
        await self.upstream.take_turn()
        try:
            reply = await self._through(other, asked, request)
        except MeshError as error:
            if error.type == missing.type:
                error.message = f"{missing.message}; and {error.message}"
            raise
        # Only now: a wrong model name gives a 404 too.
        self.only = other
        return reply

    async def _through(self, api: str, asked: str, request: Json) -> Json:
        """Send a request that came in as `asked` through the endpoint's `api`."""
        if api == "chat":
            body = request if asked == api else as_chat.request(request)
            reply = await self.upstream.chat(body | self.config.extra_body)
            return reply if asked == api else as_responses.reply(reply, request)
        body = request if asked == api else as_responses.request(request)
        reply = await self.upstream.responses(body | self.config.extra_body)
        return reply if asked == api else as_chat.reply(reply)
