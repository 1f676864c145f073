"""Calls to endpoints outside the mesh: pacing, retries, routing among several, and what their failures mean."""

import asyncio
import itertools
import logging
import time
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any, TypeVar

from pydantic import BaseModel, ValidationError

from models_servers.hosted.pacing import Pacer
from models_servers.hosted.refusals import Cause, error_within, read_refusal
from models_servers.hosted.replies import Filtered
from models_servers.usage import Ledger
from ng_core.client.retry import backoff
from ng_core.jsontext import Json, dumps, loads_within
from ng_core.logs import ThrottledLog
from ng_core.protocol.error_types import ErrorType
from ng_core.protocol.errors import MeshError, describe_invalid
from ng_core.protocol.rollout import Rollout
from ng_core.server.base import Context
from ng_core.socket_owners import owners_are_known

if TYPE_CHECKING:
    from ng_core.client.http import HttpClient, HttpReply

Result = TypeVar("Result")
_AVOID_SECONDS = 10
# An error may hold all that the model wrote.
_MAX_ERROR_BYTES = 2**20
_ERROR_TYPES = {
    Cause.BAD_KEY: ErrorType.UPSTREAM_UNAUTHORIZED,
    Cause.OUT_OF_QUOTA: ErrorType.UPSTREAM_OUT_OF_QUOTA,
    Cause.NOT_FOUND: ErrorType.UPSTREAM_NOT_FOUND,
    Cause.FULL_CONTEXT: ErrorType.CONTEXT_LENGTH_EXCEEDED,
    Cause.FILTERED: ErrorType.CONTENT_FILTER,
    Cause.RATE_LIMIT: ErrorType.UPSTREAM_UNAVAILABLE,
    Cause.OUTAGE: ErrorType.UPSTREAM_UNAVAILABLE,
    Cause.MAX_TOKENS: ErrorType.UPSTREAM_REJECTED,
    Cause.MALFORMED_CALL: ErrorType.UPSTREAM_REJECTED,
    Cause.BAD_REQUEST: ErrorType.UPSTREAM_REJECTED,
    Cause.OTHER: ErrorType.UPSTREAM_REJECTED,
}


class UpstreamError(MeshError):
    """Always a 502 or a 400: our callers resend after a 429 or 503, and the upstream has had its retries."""

    usage: Any = None
    cause: Cause = Cause.OTHER
    generation: str = ""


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
        key_sources: str = "api_key, policy_api_key or OPENAI_API_KEY",
    ) -> None:
        from ng_core.client.http import HttpClient  # Not at the top: validating a config imports this module.

        # Until an engine that we launch listens, another user can take its port.
        self._http = HttpClient(context.max_body_bytes, own_user_only=launched and owners_are_known())
        self.endpoints = [Endpoint(url, self._http, headers, timeout, context, key_sources) for url in urls]
        self._max_retries = max_retries
        self._ledger = ledger
        # By default the pauses outlast a limit per minute that names no delay.
        self.pacer = Pacer(requests_per_minute, max_pauses=2 * max_retries)
        self._log = ThrottledLog(logging.getLogger(__name__))

    async def aclose(self) -> None:
        await self._http.close()

    async def retrying(self, attempt: Callable[["Endpoint"], Awaitable[Result]], rollout: Rollout) -> Result:
        for failures in itertools.count(1):
            await self.pacer.take_turn()
            endpoint = self._endpoint_for(rollout)
            try:
                result = await attempt(endpoint)
            except UpstreamError as error:
                self._ledger.add(rollout.run, error.usage, failed=True)
                if error.cause is Cause.RATE_LIMIT:
                    self.pacer.note_rate_limit(error.retry_after)
                if error.retryable:
                    endpoint.failed_at = time.monotonic()
                if not error.retryable or failures > self._max_retries:
                    raise
                self._log.warning(error.type, f"{error.message[:2000]}; retrying")
                await asyncio.sleep(backoff(failures, error.retry_after))
            else:
                self.pacer.note_answer()
                return result
        raise AssertionError("unreachable")

    def _endpoint_for(self, rollout: Rollout) -> "Endpoint":
        """A rollout keeps to one endpoint, whose cache holds its prefix, unless that one has just failed."""
        if len(self.endpoints) == 1:
            return self.endpoints[0]
        home = rollout.replica(len(self.endpoints))
        recently = time.monotonic() - _AVOID_SECONDS
        return min(
            self.endpoints[home:] + self.endpoints[:home], key=lambda endpoint: max(endpoint.failed_at, recently)
        )


class Endpoint:
    def __init__(
        self, url: str, http: "HttpClient", headers: dict[str, str], timeout: float, context: Context, key_sources: str
    ) -> None:
        from ng_core.client.http import proxy_for

        self.url = url
        self._http = http
        self._proxy = proxy_for(url)
        self._headers = {"Content-Type": "application/json", **headers}
        self._timeout = timeout
        self._context = context
        # Where the user sets the key.
        self._key_sources = key_sources
        self.failed_at = float("-inf")
        # How many it has sent, whatever their status.
        self.replies = 0
        # The calls in flight, and when each began.
        self._calls: dict[asyncio.Timeout, float] = {}
        self._why_abandoned = ""

    def calls_older_than(self, seconds: float) -> list[asyncio.Timeout]:
        began_by = time.monotonic() - seconds
        return [call for call, began in self._calls.items() if began <= began_by and not call.expired()]

    def abandon_calls(self, older_than: float, reason: str) -> None:
        """Have them fail now, as in an outage."""
        self._why_abandoned = reason
        for call in self.calls_older_than(older_than):
            call.reschedule(0)

    async def call(self, path: str, request: Json | None, schema: type[BaseModel] | None) -> Json:
        """POST `request`, or GET without one. The reply must fit `schema`; without one it is not read."""
        base, mark, query = self.url.partition("?")
        url = f"{base}/{path}{mark}{query}"
        data = None if request is None else dumps(request)
        try:
            reply = await self._send(url, data)
        except ConnectionError as error:
            raise self._failure(Cause.OUTAGE, f"{url}: {error}") from None
        if reply.status != 200:
            raise self._refused(url, reply, reply.body[:_MAX_ERROR_BYTES].decode(errors="replace"), data)
        if schema is None:
            return {}
        try:
            body = loads_within(reply.body, self._context.max_nesting)
        except ValueError:
            raise self._unusable(url, reply, "it is not JSON") from None
        try:
            if reported := error_within(body):
                raise self._refused(url, reply, reported, data)
            self._validate(url, reply, body, schema, request)
        except UpstreamError as failure:
            failure.usage = body.get("usage") if isinstance(body, dict) else None
            raise
        return body  # type: ignore[no-any-return]

    async def _send(self, url: str, data: bytes | None) -> "HttpReply":
        call = asyncio.timeout(None)
        try:
            async with call:
                self._calls[call] = time.monotonic()
                reply = await self._http.send(url, data, self._headers, timeout=self._timeout, proxy=self._proxy)
        except TimeoutError:
            raise ConnectionError(self._why_abandoned) from None
        finally:
            del self._calls[call]
        self.replies += 1
        return reply

    def _validate(self, url: str, reply: "HttpReply", body: Any, schema: type[BaseModel], request: Json | None) -> None:
        try:
            schema.model_validate(body, context=request)
        except Filtered as filtered:
            raise self._failure(Cause.FILTERED, f"{url} withheld the reply ({filtered})") from None
        except ValidationError as error:
            raise self._unusable(url, reply, describe_invalid(error)) from None

    def _unusable(self, url: str, reply: "HttpReply", reason: str) -> UpstreamError:
        message = self._context.scrub(f"{url} gave no usable reply ({reason}): {self._excerpt(reply)}")
        return UpstreamError(ErrorType.UPSTREAM_BAD_REPLY, message)

    def _refused(self, url: str, reply: "HttpReply", error: Any, request: bytes | None) -> UpstreamError:
        refusal = read_refusal(reply.status, reply.headers, error, request or b"")
        message = f"{url} answered {reply.status}: {self._excerpt(reply)}"
        if refusal.cause is Cause.BAD_KEY:
            sent = "Check" if self._headers.keys() & {"Authorization", "x-api-key"} else "No key was sent; set"
            message += f". {sent} the model's {self._key_sources}"
        elif 300 <= reply.status < 400:
            target = reply.headers.get("location", "another URL")[:300]
            message = f"{url} answered {reply.status}, a redirect to {target}. None is followed; change the base URL"
        failure = self._failure(refusal.cause, message)
        failure.retry_after = refusal.delay if failure.retryable else None
        failure.generation = refusal.generation
        return failure

    def _failure(self, cause: Cause, message: str) -> UpstreamError:
        # A refusal that we can't tell apart is not known to be the request's fault.
        status = 502 if cause is Cause.OTHER else None
        failure = UpstreamError(_ERROR_TYPES[cause], self._context.scrub(message), status=status)
        failure.cause = cause
        return failure

    def _excerpt(self, reply: "HttpReply") -> str:
        # Scrubbed before it is cut, or half of an echoed key would remain.
        return " ".join(self._context.scrub(reply.body[:65536].decode(errors="replace")).split())[:600]
