"""Any OpenAI-compatible endpoint, whether it speaks the Responses API, Chat Completions or both."""

from typing import Annotated, ClassVar, Literal

from pydantic import Field, SecretStr

from models_servers.hosted.endpoint import EndpointConfig
from models_servers.hosted.model import OPENAI, HostedModel, short_block_fallbacks
from models_servers.hosted.upstream import Upstream
from models_servers.server import Caller
from ng_core.config.schema import Operational, Url
from ng_core.jsontext import Json


class OpenAIConfig(EndpointConfig):
    """The model is any OpenAI-compatible endpoint. It gives no token ids, so it can't be trained."""

    aliases: ClassVar[dict[str, str]] = {
        "openai_model": "model_name",
        "model": "model_name",
        "base_url": "openai_base_url",
        "api_key": "openai_api_key",
    }

    openai_base_url: Url = Field(
        default=OPENAI,
        description="The endpoint. Left out, it is the variable `policy_base_url`, else `OPENAI_BASE_URL`, and only "
        "then the default.",
    )
    openai_api_key: SecretStr | None = Field(
        default=None,
        description="The endpoint's key. Unset, it is the variable `policy_api_key`, else `OPENAI_API_KEY`; each of "
        "those goes only to the URL that was set with it, `policy_base_url` or `OPENAI_BASE_URL`.",
    )
    openai_default_headers: dict[str, SecretStr] = Field(
        default_factory=dict, description="Headers that are added to every request. Their values are never shown."
    )
    api: Literal["auto", "responses", "chat"] = Field(
        default="auto",
        description="The API that the endpoint speaks. `auto` tries the one that was called, and turns to the other "
        "for good after a 404, 405 or 501.",
    )
    extra_body: Json = Field(
        default_factory=dict,
        description="Fields that are added to every request and win over its own, as in `{top_k: 20}`.",
    )
    drop_input_reasoning_items: bool = Field(
        default=False, description="Leaves earlier reasoning items out of Responses requests."
    )
    answers_as: Annotated[str | None, Operational] = Field(
        default=None,
        description="For a judge whose `model_name` is an alias, such as an Azure deployment: the name in its replies. "
        "Unset, a judge that answers under another name stops the run.",
    )

    @classmethod
    def fallbacks(cls, fields: Json, variables: Json) -> Json:
        return short_block_fallbacks(fields, variables, "openai_base_url", "openai_api_key")


class OpenAIModel(HostedModel):
    config: OpenAIConfig

    def connect(self) -> Upstream:
        config = self.config
        self.only = None if config.api == "auto" else config.api
        self.extra_body = config.extra_body
        self.answers_as = config.answers_as
        headers = {name: value.get_secret_value() for name, value in config.openai_default_headers.items()}
        return config.upstream(self, [config.openai_base_url], config.openai_api_key, headers)

    async def responses(self, request: Json, caller: Caller) -> Json:
        if self.config.drop_input_reasoning_items and isinstance(request["input"], list):
            request["input"] = [item for item in request["input"] if item.get("type") != "reasoning"]
        return await super().responses(request, caller)
