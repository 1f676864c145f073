"""Calls to an OpenAI-compatible endpoint outside the mesh: pacing, retries, and what its failures mean."""

import asyncio
import itertools
import logging
import re
import time
from collections.abc import Awaitable, Callable
from typing import Any, Literal

from pydantic import BaseModel, Field, ValidationError, model_validator
from yarl import URL

from models_servers.as_responses import with_required_fields
from models_servers.usage import Ledger
from ng_core.errors import MeshError, describe_invalid
from ng_core.http import HttpClient, HttpReply, NoReply, NotSent, proxy_for
from ng_core.jsontext import Json, dumps, loads_within
from ng_core.logs import ThrottledLog
from ng_core.retry import backoff, parse_retry_after
from ng_core.rollout import Rollout
from ng_core.server.base import Context
from ng_core.wire import Body, OutputItem

# The wordings of OpenAI, vLLM, SGLang, llama.cpp and Anthropic.
_OVERFLOW = re.compile(
    r"context[ _](length|window|size)|maximum (allowed|model) length|prompt is too long", re.IGNORECASE
)


class _Item(OutputItem):
    @model_validator(mode="after")
    def _is_whole(self) -> "_Item":
        if self.type == "function_call" and None in (self.call_id, self.name, self.arguments):
            raise ValueError("a function_call needs call_id, name and arguments")
        if self.type == "message" and None in (self.role, self.content):
            raise ValueError("a message needs role and content")
        return self


class _ResponsesReply(Body):
    output: list[_Item]
    # A reply that failed or is still running must not be scored as an empty answer.
    status: Literal["completed", "incomplete"] | None = None
    error: None = None
    usage: Json | None = None
    incomplete_details: Json | None = None


class _Function(Body):
    name: str


class _ToolCall(Body):
    function: _Function


class _Message(Body):
    content: str | list[Json] | None = None
    tool_calls: list[_ToolCall] | None = None


class _Choice(Body):
    message: _Message
    finish_reason: str | None = None

    @model_validator(mode="after")
    def _has_finished(self) -> "_Choice":
        if self.finish_reason in ("abort", "error"):
            raise ValueError(f"the generation ended with '{self.finish_reason}'")
        return self


class _ChatReply(Body):
    choices: list[_Choice] = Field(min_length=1)


class UpstreamError(MeshError):
    """Always a 502 or a 400: our callers resend after a 429 or 503, and the upstream has had its retries."""

    usage: Any = None


class Upstream:
    def __init__(
        self,
        base_url: str,
        headers: dict[str, str],
        timeout: float,
        max_retries: int,
        requests_per_minute: float | None,
        ledger: Ledger,
        context: Context,
    ) -> None:
        self._base, self._proxy = URL(base_url), proxy_for(base_url)
        self._headers = {"Content-Type": "application/json", **headers}
        self._timeout, self._max_retries, self._ledger, self._context = timeout, max_retries, ledger, context
        self._interval = 60 / requests_per_minute if requests_per_minute else 0
        self._queue, self._next_turn = asyncio.Lock(), 0.0
        self._http = HttpClient(context.max_body_bytes)
        self._log = ThrottledLog(logging.getLogger(__name__))

    async def close(self) -> None:
        await self._http.close()

    async def take_turn(self) -> None:
        """Space requests evenly, because providers enforce a limit per minute over shorter spans."""
        if self._interval:
            async with self._queue:
                await asyncio.sleep(max(0, self._next_turn - time.monotonic()))
                self._next_turn = time.monotonic() + self._interval

    async def retrying(self, attempt: Callable[[], Awaitable[Json]], rollout: Rollout) -> Json:
        for failures in itertools.count(1):
            await self.take_turn()
            try:
                return await attempt()
            except UpstreamError as error:
                self._ledger.add(rollout.run, error.usage, failed=True)
                if not error.retryable or failures > self._max_retries:
                    raise
                self._log.warning(error.type, f"{error.message[:2000]}; retrying")
                await asyncio.sleep(backoff(failures, error.retry_after))
        raise AssertionError("unreachable")

    async def responses(self, request: Json) -> Json:
        reply = with_required_fields(await self._post("responses", request, _ResponsesReply), request)
        written, limit = (reply.get("usage") or {}).get("output_tokens"), request.get("max_output_tokens")
        if reply.get("status") != "incomplete" and isinstance(written, int) and limit and written >= limit:
            # Some servers say "completed" of a reply that they cut.
            reply |= {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        return reply

    async def chat(self, request: Json) -> Json:
        return await self._post("chat/completions", request, _ChatReply)

    async def _post(self, path: str, request: Json, schema: type[BaseModel]) -> Json:
        url = (self._base / path).with_query(self._base.query) if self._base.query_string else self._base / path
        try:
            reply = await self._http.send_within(self._timeout, "POST", url, dumps(request), self._headers, self._proxy)
        except (NotSent, NoReply) as error:
            raise self._failure("upstream_unavailable", f"{url}: {error}", retryable=True) from None
        if reply.status != 200:
            raise self._refusal(url, reply)
        body: Any = None
        try:
            body = loads_within(reply.body, self._context.max_nesting)
            schema.model_validate(body)
        except ValueError as error:
            reason = describe_invalid(error) if isinstance(error, ValidationError) else "it is not JSON"
            message = f"{url} gave no usable reply ({reason}): {self._excerpt(reply)}"
            failure = self._failure("upstream_bad_reply", message, retryable=True)
            failure.usage = body.get("usage") if isinstance(body, dict) else None
            raise failure from None
        return body  # type: ignore[no-any-return]

    def _refusal(self, url: URL, reply: HttpReply) -> UpstreamError:
        status, said = reply.status, self._excerpt(reply)
        message = f"{url} answered {status}: {said}"
        if status == 401:
            sent = "Check" if "Authorization" in self._headers else "No key was sent; set"
            fix = f"{sent} openai_api_key, policy_api_key or OPENAI_API_KEY"
            return self._failure("upstream_unauthorized", f"{message}. {fix}")
        if status == 402 or "insufficient_quota" in said:
            return self._failure("upstream_out_of_quota", message)
        if status in (404, 405, 501):
            return self._failure("upstream_not_found", message)
        if status in (400, 413, 422) and _OVERFLOW.search(said):
            return self._failure("context_length_exceeded", message, status=400)
        if status in (408, 409, 425, 429) or status >= 500:
            failure = self._failure("upstream_unavailable", message, retryable=True)
            failure.retry_after = parse_retry_after(reply.headers.get("retry-after"))
            return failure
        return self._failure("upstream_rejected", message, status=400 if status in (400, 413, 422) else 502)

    def _failure(self, type: str, message: str, *, status: int = 502, retryable: bool = False) -> UpstreamError:
        return UpstreamError(type, self._context.scrub(message), status=status, retryable=retryable)

    def _excerpt(self, reply: HttpReply) -> str:
        # Scrubbed before it is cut, or half of an echoed key would remain.
        return " ".join(self._context.scrub(reply.body[:65536].decode(errors="replace")).split())[:600]
