"""What every model server shares: its routes, both of OpenAI's APIs, and the count of tokens."""

from typing import Annotated, Any

from pydantic import Field

from models_servers import as_chat, as_responses
from models_servers.usage import Ledger, Prices
from ng_core.config.schema import Operational, ServerConfig
from ng_core.errors import bad_request
from ng_core.jsontext import Json
from ng_core.rollout import Rollout
from ng_core.server.base import Call, Context, Route, Server
from ng_core.wire import Body, Response, ResponsesRequest, check, without_nulls


class ModelConfig(ServerConfig):
    model_name: str
    prices: Annotated[Prices | None, Operational] = None


class ChatMessage(Body):
    role: str
    content: str | list[Json] | None = None


class ChatRequest(Body):
    """A Chat Completions request."""

    messages: list[ChatMessage] = Field(min_length=1)


class ModelServer(Server):
    """An implementation overrides `responses`, `chat` or both; the other one is translated."""

    kind = "responses_api_models"
    config: ModelConfig

    def __init__(self, config: ModelConfig, context: Context) -> None:
        super().__init__(config, context)
        self.ledger = Ledger(config.prices)

    async def responses(self, request: Json, rollout: Rollout) -> Json:
        return as_responses.reply(await self.chat(as_chat.request(request), rollout), request)

    async def chat(self, request: Json, rollout: Rollout) -> Json:
        return as_chat.reply(await self.responses(as_responses.request(request), rollout))

    def routes(self) -> list[Route]:
        return [
            Route("POST", "/v1/responses", self._serve_responses, ResponsesRequest, Response, "Responses API"),
            Route("POST", "/v1/chat/completions", self._serve_chat, ChatRequest, summary="Chat Completions API"),
            Route("GET", "/v1/models", self._list_models, summary="The model that is served", limited=False),
            Route("GET", "/usage", self._report_usage, summary="Tokens and cost, or one ?run's", limited=False),
        ]

    def gauges(self) -> dict[str, float]:
        return {name: value for name, value in self.ledger.total.to_json().items() if value is not None}

    async def _serve_responses(self, call: Call) -> Json:
        return await self._serve(call, ResponsesRequest, self.responses)

    async def _serve_chat(self, call: Call) -> Json:
        return await self._serve(call, ChatRequest, self.chat)

    async def _serve(self, call: Call, schema: Any, generate: Any) -> Json:
        request, rollout = without_nulls(call.json()), Rollout.of_request(call.headers)
        check(schema, request)
        for name in ("stream", "background"):
            if request.pop(name, False):
                raise bad_request(f"'{name}' is not supported")
        request["model"] = self.config.model_name
        reply: Json = await generate(request, rollout)
        self.ledger.add(rollout.run, reply.get("usage"))
        return reply

    async def _list_models(self, call: Call) -> Json:
        model = {"id": self.config.model_name, "object": "model", "created": 0, "owned_by": self.context.key}
        return {"object": "list", "data": [model]}

    async def _report_usage(self, call: Call) -> Json:
        return self.ledger.report(call.query.get("run"))
