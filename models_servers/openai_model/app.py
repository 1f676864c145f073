"""Any OpenAI-compatible endpoint, whether it speaks the Responses API, Chat Completions or both."""

from typing import Annotated, ClassVar, Literal

from pydantic import Field, SecretStr

from models_servers.hosted.model import OPENAI, EndpointConfig, HostedModel, short_block_fallbacks
from models_servers.hosted.upstream import Upstream
from models_servers.server import Caller
from ng_core.config.schema import Operational, Url
from ng_core.jsontext import Json


class OpenAIConfig(EndpointConfig):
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
    answers_as: Annotated[str | None, Operational] = Field(
        default=None, description="The model that a judge's replies name, if `model_name` is an alias of it."
    )

    @classmethod
    def fallbacks(cls, fields: Json, variables: Json) -> Json:
        return short_block_fallbacks(fields, variables, "openai_base_url", "openai_api_key")


class OpenAIModel(HostedModel):
    config: OpenAIConfig

    def connect(self) -> Upstream:
        config = self.config
        self.only, self.extra_body = None if config.api == "auto" else config.api, config.extra_body
        self.answers_as = config.answers_as
        headers = {name: value.get_secret_value() for name, value in config.openai_default_headers.items()}
        return config.upstream(self, [config.openai_base_url], config.openai_api_key, headers)

    async def responses(self, request: Json, caller: Caller) -> Json:
        if self.config.drop_input_reasoning_items and isinstance(request["input"], list):
            request["input"] = [item for item in request["input"] if item.get("type") != "reasoning"]
        return await super().responses(request, caller)
