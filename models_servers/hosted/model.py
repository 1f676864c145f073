"""A model behind an OpenAI-compatible endpoint, used as text: no tokenizer, and so no token ids."""

import os
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from typing import Any, Literal

from models_servers.hosted.endpoint import EndpointModel
from models_servers.hosted.refusals import Cause
from models_servers.hosted.replies import ChatReply, CompletionReply, ResponsesReply, has_used_up_limit
from models_servers.hosted.thoughts import with_thought_apart, with_thought_inline
from models_servers.hosted.upstream import Endpoint, UpstreamError
from models_servers.server import Caller
from models_servers.usage import REFUSED
from ng_core.jsontext import Json, dumps, loads
from ng_core.protocol.apis import as_chat, as_responses
from ng_core.protocol.apis.bodies import chat_choice, completion, new_id, without_chat_fields
from ng_core.protocol.error_types import ErrorType
from ng_core.protocol.errors import MeshError
from ng_core.protocol.picture_parts import with_pictures_after_results

OPENAI = "https://api.openai.com/v1"


def short_block_fallbacks(fields: Json, variables: Json, url_field: str, key_field: str) -> Json:
    """The model, URL and key that a block leaves out: from the `policy_*` variables, else from `OPENAI_*`."""
    environment_url = os.environ.get("OPENAI_BASE_URL")
    policy_url = variables.get("policy_base_url") or environment_url
    # A key is sent only to the endpoint that it was meant for.
    keys = [(policy_url, variables.get("policy_api_key")), (environment_url, os.environ.get("OPENAI_API_KEY"))]
    url = str(fields.get(url_field) or policy_url or OPENAI).rstrip("/")
    key = next((key for meant_for, key in keys if key and url == str(meant_for or OPENAI).rstrip("/")), None)
    found = {"model_name": variables.get("policy_model_name"), url_field: policy_url, key_field: key}
    return {name: value for name, value in found.items() if value and name not in fields}


class HostedModel(EndpointModel):
    has_provider = True
    # The one API that the endpoint speaks, once that is known.
    only: Literal["responses", "chat"] | None = None
    extra_body: Json
    _answered: frozenset[str] = frozenset()
    _refuses_max_tokens = False

    async def fetch_response(self, request: Json, caller: Caller) -> Json:
        return await self.upstream.retrying(partial(self._either_api, "responses", request), caller.rollout)

    async def chat(self, request: Json, caller: Caller) -> Json:
        return await self.upstream.retrying(partial(self._either_api, "chat", request), caller.rollout)

    async def complete(self, request: Json, caller: Caller) -> Json:
        body = request | self.extra_body
        return await self.upstream.retrying(lambda to: to.call("completions", body, CompletionReply), caller.rollout)

    async def _either_api(self, asked: str, request: Json, endpoint: Endpoint) -> Json:
        # Read once: another call may find the endpoint's API while this one waits for its 404.
        only = self.only
        try:
            return await self._through(only or asked, asked, request, endpoint)
        except MeshError as error:
            if error.type != ErrorType.UPSTREAM_NOT_FOUND or only:
                raise
            missing = error
        other: Literal["responses", "chat"] = "chat" if asked == "responses" else "responses"
        await self.upstream.pacer.take_turn()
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
        try:
            if api == asked:
                reply = await (self._call_chat if api == "chat" else self._call_responses)(request, endpoint)
            elif api == "chat":
                reply = as_responses.reply(await self._call_chat(as_chat.request(request), endpoint), request)
            else:
                reply = as_chat.reply(await self._call_responses(as_responses.request(request), endpoint))
        except UpstreamError as error:
            if error.type == ErrorType.UPSTREAM_NOT_FOUND and api in self._answered:  # A gateway's hiccup.
                error.type = ErrorType.UPSTREAM_UNAVAILABLE
                error.retryable = True
            if error.cause is not Cause.MALFORMED_CALL:
                raise
            reply = _malformed_call_as_text(error, asked, request)
        self._answered |= {api}
        return reply

    async def _call_chat(self, request: Json, endpoint: Endpoint) -> Json:
        body = request | self.extra_body
        body["messages"] = with_pictures_after_results(list(map(with_thought_inline, body["messages"])))
        for message in body["messages"]:
            _mend_arguments(call.get("function") for call in message.get("tool_calls") or ())
        reply = await self._post_chat(body, endpoint)
        for choice in reply["choices"]:
            choice["message"] = with_thought_apart(choice["message"])
        return reply

    async def _post_chat(self, body: Json, endpoint: Endpoint) -> Json:
        # The older name goes first, because some endpoints ignore the newer one without a word.
        if "max_tokens" in body and not self._refuses_max_tokens:
            try:
                return await endpoint.call("chat/completions", body, ChatReply)
            except UpstreamError as error:
                if error.cause is not Cause.MAX_TOKENS:
                    raise
            self._refuses_max_tokens = True
            await self.upstream.pacer.take_turn()
        if "max_tokens" in body:
            body.setdefault("max_completion_tokens", body.pop("max_tokens"))
        return await endpoint.call("chat/completions", body, ChatReply)

    async def _call_responses(self, request: Json, endpoint: Endpoint) -> Json:
        body = request | self.extra_body
        if isinstance(body["input"], list):
            body["input"] = without_chat_fields(body["input"])
            _mend_arguments(body["input"])
        reply = as_responses.with_required_fields(await endpoint.call("responses", body, ResponsesReply), body)
        if has_used_up_limit(body, reply.get("usage")) or (reply.get("incomplete_details") or {}).get("reason"):
            reply |= {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        return reply


def _malformed_call_as_text(error: UpstreamError, api: str, request: Json) -> Json:
    """The reply that the provider has refused. As a failure, the model's mistake would drop out of the mean."""
    choice = chat_choice(0, error.generation, [], cut=False)
    reply = completion(new_id("chatcmpl"), request["model"], [choice], 0, 0)
    if api == "responses":
        reply = as_responses.reply(reply, request)
    reply["usage"][REFUSED] = True
    return reply


def _mend_arguments(calls: Iterable[Any]) -> None:
    """Some endpoints refuse a history with a malformed call, which would turn the model's mistake into a failure."""
    for call in calls:
        if isinstance(call, dict) and isinstance(text := call.get("arguments"), str):
            with suppress(ValueError):
                if isinstance(loads(text), dict):
                    continue
            call["arguments"] = dumps({"_raw": text} if text.strip() else {}).decode()
