"""Calls to endpoints outside the mesh: pacing, retries, routing among several, and what their failures mean."""

import asyncio
import itertools
import logging
import re
import time
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any, TypeVar

from pydantic import BaseModel, ValidationError

from models_servers.usage import Ledger
from ng_core.client.retry import backoff, parse_retry_after
from ng_core.jsontext import Json, dumps, loads_within
from ng_core.logs import ThrottledLog
from ng_core.protocol.errors import MeshError, describe_invalid
from ng_core.protocol.rollout import Rollout
from ng_core.server.base import Context
from ng_core.socket_owners import owners_are_known

if TYPE_CHECKING:
    from ng_core.client.http import HttpClient, HttpReply

Result = TypeVar("Result")
_AVOID_SECONDS = 10
# The wordings of OpenAI, vLLM, SGLang, llama.cpp, Anthropic and Gemini.
_OVERFLOW = re.compile(
    r"context[ _](length|window|size)|maximum (allowed|model) length|prompt is too long|input token count",
    re.IGNORECASE,
)


class UpstreamError(MeshError):
    """Always a 502 or a 400: our callers resend after a 429 or 503, and the upstream has had its retries."""

    usage: Any = None


class Upstream:
    """One or more endpoints that serve the same model."""

    def __init__(
        self,
        urls: list[str],
        headers: dict[str, str],
        timeout: float,
        max_retries: int,
        requests_per_minute: float | None,
        ledger: Ledger,
        context: Context,
        *,
        launched: bool = False,
    ) -> None:
        from ng_core.client.http import HttpClient  # Not at the top: validating a config imports this module.

        # Until an engine that we launch listens, another user can take its port.
        self._http = HttpClient(context.max_body_bytes, own_user_only=launched and owners_are_known())
        self.endpoints = [Endpoint(url, self._http, headers, timeout, context) for url in urls]
        self._max_retries, self._ledger = max_retries, ledger
        self._interval = 60 / requests_per_minute if requests_per_minute else 0
        self._queue, self._next_turn = asyncio.Lock(), 0.0
        self._log = ThrottledLog(logging.getLogger(__name__))

    async def aclose(self) -> None:
        await self._http.close()

    async def take_turn(self) -> None:
        """Space requests evenly, because providers enforce a limit per minute over shorter spans."""
        if self._interval:
            async with self._queue:
                await asyncio.sleep(max(0, self._next_turn - time.monotonic()))
                self._next_turn = time.monotonic() + self._interval

    async def retrying(self, attempt: Callable[["Endpoint"], Awaitable[Result]], rollout: Rollout) -> Result:
        for failures in itertools.count(1):
            await self.take_turn()
            endpoint = self._endpoint_for(rollout)
            try:
                return await attempt(endpoint)
            except UpstreamError as error:
                self._ledger.add(rollout.run, error.usage, failed=True)
                if error.retryable:
                    endpoint.failed_at = time.monotonic()
                if not error.retryable or failures > self._max_retries:
                    raise
                self._log.warning(error.type, f"{error.message[:2000]}; retrying")
                await asyncio.sleep(backoff(failures, error.retry_after))
        raise AssertionError("unreachable")

    def _endpoint_for(self, rollout: Rollout) -> "Endpoint":
        """A rollout keeps to one endpoint, whose cache holds its prefix, unless that one has just failed."""
        if len(self.endpoints) == 1:
            return self.endpoints[0]
        home, recently = rollout.replica(len(self.endpoints)), time.monotonic() - _AVOID_SECONDS
        return min(
            self.endpoints[home:] + self.endpoints[:home], key=lambda endpoint: max(endpoint.failed_at, recently)
        )


class Endpoint:
    def __init__(self, url: str, http: "HttpClient", headers: dict[str, str], timeout: float, context: Context) -> None:
        from ng_core.client.http import proxy_for

        self.url, self._http, self._proxy = url, http, proxy_for(url)
        self._headers = {"Content-Type": "application/json", **headers}
        self._timeout, self._context = timeout, context
        self.failed_at = float("-inf")

    async def call(self, path: str, request: Json | None, schema: type[BaseModel] | None) -> Json:
        """POST `request`, or GET without one. The reply must fit `schema`; without one it is not read."""
        base, mark, query = self.url.partition("?")
        url, data = f"{base}/{path}{mark}{query}", None if request is None else dumps(request)
        try:
            reply = await self._http.send(url, data, self._headers, timeout=self._timeout, proxy=self._proxy)
        except ConnectionError as error:
            raise self._failure("upstream_unavailable", f"{url}: {error}", retryable=True) from None
        if reply.status != 200:
            raise self._refusal(url, reply)
        if schema is None:
            return {}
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

    def _refusal(self, url: str, reply: "HttpReply") -> UpstreamError:
        status, said = reply.status, self._excerpt(reply)
        message = f"{url} answered {status}: {said}"
        if status == 401:
            sent = "Check" if "Authorization" in self._headers else "No key was sent; set"
            fix = f"{sent} the model's api_key, policy_api_key or OPENAI_API_KEY"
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

    def _excerpt(self, reply: "HttpReply") -> str:
        # Scrubbed before it is cut, or half of an echoed key would remain.
        return " ".join(self._context.scrub(reply.body[:65536].decode(errors="replace")).split())[:600]
