"""What every model server shares: OpenAI's and Anthropic's APIs, streamed and not, in a rollout's trace or outside."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Annotated, Any

import fastapi
from pydantic import Field

from models_servers.bodies import (
    ChatCompletion,
    ChatRequest,
    CompletionRequest,
    ListedModel,
    ModelList,
    TextCompletion,
)
from models_servers.earlier_responses import EarlierResponses
from models_servers.messages_stream import MessagesStream
from models_servers.streams import ChatStream, CompletionStream, ResponsesStream, Stream
from models_servers.tokens.traces import OpenTrace
from models_servers.tracing import SIGNED, SIGNED_PARAMETERS, Tracing
from models_servers.usage import Ledger, Prices
from ng_core.background import alongside
from ng_core.config.capabilities import Capability
from ng_core.config.schema import Operational, Positive, ServerConfig
from ng_core.jsontext import Json
from ng_core.protocol.apis import as_chat, as_responses, as_rllm, from_messages, open_responses
from ng_core.protocol.apis.bodies import new_id, without
from ng_core.protocol.apis.messages import CountTokensRequest, Message, MessagesRequest, TokenCount, error_reply
from ng_core.protocol.apis.sampling import sampling_of, with_defaults
from ng_core.protocol.body import Done
from ng_core.protocol.error_types import ErrorType
from ng_core.protocol.errors import MeshError, bad_request
from ng_core.protocol.headers import NAMED_MODEL_ONLY, NO_ECHO, ROLLOUT_ID
from ng_core.protocol.responses import Response, ResponsesRequest, as_items, without_nulls
from ng_core.protocol.rollout import Rollout
from ng_core.protocol.usage import TokenCounts, UsageReport
from ng_core.server.base import Context, Server
from ng_core.server.call import Call, EventStream, JsonReply, SendEvent
from ng_core.server.guard import Audience
from ng_core.server.routes import Route

_SAMPLING_PATHS = ("/v1/responses", "/v1/chat/completions", "/v1/completions", "/v1/model_response", "/v1/models")
_MESSAGES_PATHS = ("/v1/messages", "/v1/messages/count_tokens")
# The least that the Responses API takes.
_SHORTEST_REPLY = 16


class ModelConfig(ServerConfig):
    """Every server of a language model has these fields."""

    model_name: str = Field(
        description="The model that is served, whatever name a request gives: an endpoint's name for it, a Hub name or "
        "a folder. Left out on a model that is called over HTTP, it is the variable `policy_model_name`."
    )
    prices: Annotated[Prices | None, Operational] = Field(
        default=None,
        description="Dollars for a million tokens. Unset, the cost shows as unknown and `max_cost` is refused.",
    )
    trace_lease: Annotated[Positive, Operational] = Field(
        default=600, description="Seconds after which a rollout's trace that is not used is closed."
    )

    def gives_token_ids(self) -> bool | None:
        return False


@dataclass
class Caller:
    """Who a reply is for."""

    rollout: Rollout
    trace: OpenTrace | None
    stream: Stream | None = None
    wants_token_ids: bool = False
    named_model_only: bool = False
    # What a caller of Anthropic's API has sent, before it was translated.
    messages_request: Json | None = None
    response_id: str = field(default_factory=lambda: new_id("resp"))


Generate = Callable[[Json, Caller], Awaitable[Json]]
ReplyTo = Callable[[Call, Json, Caller], Awaitable[Json]]


class ModelServer(Server):
    """An implementation overrides `chat`, and the other APIs where it has a better way than translation."""

    kind = "responses_api_models"
    has_tokens = False
    # Whether a `previous_response_id` that this server does not know may be one of its provider's.
    has_provider = False
    config: ModelConfig

    def __init__(self, config: ModelConfig, context: Context) -> None:
        super().__init__(config, context)
        self.ledger = Ledger(config.prices)
        self._tracing = Tracing(context, config.trace_lease, self.has_tokens, self.paused_seconds)
        self._earlier_responses = EarlierResponses()

    async def chat(self, request: Json, caller: Caller) -> Json:
        raise NotImplementedError

    async def responses(self, request: Json, caller: Caller) -> Json:
        return as_responses.reply(await self.chat(as_chat.request(request), caller), request)

    async def complete(self, request: Json, caller: Caller) -> Json:
        raise bad_request("this model has no Completions API")

    async def count_tokens(self, request: Json, caller: Caller) -> int:
        """The length of a chat request's prompt. Without the tokenizer, only a reply can tell it."""
        reply = await self.chat(request | {"max_tokens": _SHORTEST_REPLY}, caller)
        self.ledger.add(caller.rollout.run, reply.get("usage"))
        if count := TokenCounts.of(reply.get("usage")).input:
            return count
        raise bad_request("this model's endpoint does not count tokens")

    def paused_seconds(self) -> float:
        return 0

    @asynccontextmanager
    async def lifespan(self) -> AsyncIterator[None]:
        with alongside(self._tracing.traces.open.expire_forever()):
            yield

    def routes(self) -> list[Route]:
        signed: Json = {
            "audience": Audience.ANYONE,
            "check_path": self._tracing.trace_of,
            "openapi_extra": SIGNED_PARAMETERS,
        }
        serves_editors = Capability.SERVES_EDITORS in self.config.declared_capabilities()
        audience = Audience.EDITORS if serves_editors else Audience.MESH
        return [
            *self._sampling_routes("", audience=audience),
            *self._sampling_routes(SIGNED, **signed),
            *self._messages_routes("", audience=audience),
            *self._messages_routes(SIGNED, **signed),
            # Agents are given a URL that ends with /v1, and Anthropic's clients add their own.
            *self._messages_routes(SIGNED + "/v1", include_in_schema=False, **signed),
            Route("POST", SIGNED + "/{other:path}", self.refuse_other_route, limited=False, **signed),
            *self._tracing.routes(),
            Route("GET", "/usage", self.report_usage, limited=False),
        ]

    def gauges(self) -> dict[str, float]:
        usage = {name: value for name, value in self.ledger.total.to_json().items() if value is not None}
        return usage | {"traces_open": len(self._tracing.traces.open)}

    def note_failure(self, call: Call, error: MeshError) -> None:
        # A count samples nothing, and its callers make do without it.
        if not call.scope["path"].endswith("/count_tokens"):
            self._tracing.note_failure(call, error)

    def error_body(self, call: Call, status: int, body: Json) -> Json:
        path = call.scope["path"]
        if call.events_sent and path.endswith("/responses"):
            return open_responses.error_event(body["error"], call.events_sent)
        return error_reply(status, body["error"]) if path.endswith(_MESSAGES_PATHS) else body

    async def create_response(self, body: ResponsesRequest, call: Call) -> fastapi.Response:
        """OpenAI's Responses API. With `Prefer: return=minimal`, a reply repeats few parameters and is not stored."""
        return await self._answer(call, self._respond, ResponsesStream)

    async def create_chat_completion(self, body: ChatRequest, call: Call) -> fastapi.Response:
        """OpenAI's Chat Completions API."""
        return await self._answer(call, partial(self._generate, self.chat), ChatStream)

    async def create_completion(self, body: CompletionRequest, call: Call) -> fastapi.Response:
        """OpenAI's Completions API."""
        return await self._answer(call, partial(self._generate, self.complete), CompletionStream)

    async def create_model_response(self, body: as_rllm.ModelRequest, call: Call) -> fastapi.Response:
        """rLLM's model call, which answers with token ids."""
        return await self._answer(call, partial(self._generate, self._model_response), None)

    async def create_message(self, body: MessagesRequest, call: Call) -> fastapi.Response:
        """Anthropic's Messages API. Errors have its types, with ours as their `code`."""
        asked, request, caller = self._translated(call)

        async def generate() -> Json:
            return from_messages.reply(await self._generate(self.chat, call, request, caller), asked)

        if not body.stream:
            return JsonReply(await generate())

        async def produce(send_event: SendEvent) -> None:
            caller.stream = events = MessagesStream(send_event, asked, caller.response_id)
            await events.finish(await generate())

        return EventStream(produce)

    async def count_message_tokens(self, body: CountTokensRequest, call: Call) -> TokenCount:
        """The length of a Messages request's prompt."""
        _, request, caller = self._translated(call)
        return TokenCount(input_tokens=await self.count_tokens(request, caller))

    async def list_models(self) -> ModelList:
        """The model that is served."""
        return ModelList(data=[ListedModel(id=self.config.model_name, owned_by=self.context.key)])

    async def report_usage(self, run: str | None = None) -> UsageReport:
        """Tokens and cost, of one `run` or of all."""
        return self.ledger.report(run or None)

    async def refuse_other_route(self, other: str) -> Done:
        """A 404 that the trace records, so that an agent which asks another API is not scored."""
        known = ", ".join(_SAMPLING_PATHS + _MESSAGES_PATHS)
        message = f"a rollout's URL has no route POST /{other[:200]}, only {known}"
        raise MeshError(ErrorType.NOT_FOUND, message)

    def _sampling_routes(self, prefix: str, **access: Any) -> list[Route]:
        responses, chat, completions, model_response, models = (prefix + path for path in _SAMPLING_PATHS)
        streamed = {"other_replies": (EventStream.media_type,), **access}
        return [
            Route("POST", responses, self.create_response, response_model=Response, **streamed),
            Route("POST", chat, self.create_chat_completion, response_model=ChatCompletion, **streamed),
            Route("POST", completions, self.create_completion, response_model=TextCompletion, **streamed),
            Route("POST", model_response, self.create_model_response, response_model=as_rllm.ModelReply, **access),
            Route("GET", models, self.list_models, limited=False, **access),
        ]

    def _messages_routes(self, prefix: str, **access: Any) -> list[Route]:
        messages, count_tokens = (prefix + path for path in _MESSAGES_PATHS)
        streamed = {"other_replies": (EventStream.media_type,), **access}
        return [
            Route("POST", messages, self.create_message, response_model=Message, **streamed),
            Route("POST", count_tokens, self.count_message_tokens, **access),
        ]

    def _caller_of(self, call: Call) -> Caller:
        trace = self._tracing.trace_of(call)
        rollout = trace.rollout if trace else Rollout.of_request(call.header_values)
        return Caller(rollout, trace, named_model_only=NAMED_MODEL_ONLY in call.header_values)

    def _translated(self, call: Call) -> tuple[Json, Json, Caller]:
        """A Messages request, and the same as a chat request, which is all that models and traces know of."""
        caller = self._caller_of(call)
        asked = from_messages.with_output_config(without_nulls(call.fields)) | {"model": self.config.model_name}
        caller.messages_request = asked
        return asked, from_messages.chat_request(asked), caller

    async def _answer(self, call: Call, reply_to: ReplyTo, stream: type[Stream] | None) -> fastapi.Response:
        request = without_nulls(call.fields)
        if request.pop("background", False):
            raise bad_request("'background' is not supported")
        request["model"] = self.config.model_name
        caller = self._caller_of(call)
        if not (stream and request.pop("stream", False)):
            return JsonReply(await reply_to(call, request, caller))

        async def produce(send_event: SendEvent) -> None:
            caller.stream = events = stream(send_event, request, caller.response_id)
            await events.finish(await reply_to(call, request, caller))

        return EventStream(produce)

    async def _respond(self, call: Call, request: Json, caller: Caller) -> Json:
        earlier = caller.trace.earlier_responses if caller.trace else self._earlier_responses
        owner = "" if caller.trace else call.header_values.get(ROLLOUT_ID, "")
        whole = request
        if previous_id := request.get("previous_response_id"):
            if (items := earlier.conversation(owner, previous_id)) is not None:
                whole = without(request, "previous_response_id") | {"input": items + as_items(request["input"])}
            elif caller.trace or not self.has_provider:
                why = "it is another rollout's, was not stored, or has made room for newer ones"
                raise bad_request(f"the previous response '{previous_id[:100]}' is not found: {why}")
        response = await self._generate(self.responses, call, dict(whole), caller)
        if NO_ECHO.items() <= call.header_values.items():
            return response
        if request.get("store", True):
            earlier.add(owner, request, response)
        as_sampled = with_defaults(request, caller.trace.limits.sampling) if caller.trace else request
        return open_responses.in_full(response, as_sampled)

    async def _generate(self, generate: Generate, call: Call, request: Json, caller: Caller) -> Json:
        if trace := caller.trace:
            request = with_defaults(request, trace.limits.sampling)
            overflows_before = trace.overflows
            with self._tracing.traces.running_a_call(trace):
                reply = await generate(request, caller)
            trace.replies.append(reply)
            trace.sampling.append(sampling_of(request))
            trace.last_request = request
            self._tracing.note_answer(trace, call, overflows_before)
        else:
            reply = await generate(request, caller)
        self.ledger.add(caller.rollout.run, reply.get("usage"))
        return reply

    async def _model_response(self, request: Json, caller: Caller) -> Json:
        caller.wants_token_ids = True
        return as_rllm.reply(await self.chat(as_rllm.chat_request(request), caller))
