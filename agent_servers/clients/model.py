"""The model as one rollout reaches it: a model server of the mesh, or the URL that a trainer elsewhere has given."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Awaitable
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from ng_core.client.addresses import is_loopback, route_to, with_host
from ng_core.jsontext import Json, dumps, loads
from ng_core.leases import renew_forever
from ng_core.protocol.apis import as_rllm
from ng_core.protocol.apis.endings import Ending, ending_of
from ng_core.protocol.episode import Limits, OpenedTrace, Trace
from ng_core.protocol.error_types import ErrorType
from ng_core.protocol.errors import MeshError
from ng_core.protocol.headers import NO_ECHO, ROLLOUT_SESSION
from ng_core.protocol.rollout import Rollout

if TYPE_CHECKING:
    from ng_core.client.mesh import Mesh

_RENEW = {ROLLOUT_SESSION: "open"}


class ModelClient:
    # Set on leaving `traced`, if there was one to read.
    trace: Trace | None = None

    async def ask(self, request: Json) -> Json:
        """The response to a Responses request."""
        raise NotImplementedError

    def traced(self) -> contextlib.AbstractAsyncContextManager[None]:
        """Goes around all of a rollout's model calls."""
        return contextlib.nullcontext()

    def traced_for_others(self, sampling: Json) -> contextlib.AbstractAsyncContextManager[None]:
        """Goes around calls that are not made through `ask`. They get what they leave unset of `sampling`."""
        return contextlib.nullcontext()

    async def base_url(self, towards: str | None = None) -> str:
        """The OpenAI base URL of this rollout, for this process or for a caller on the host `towards`."""
        raise NotImplementedError

    async def replies_so_far(self) -> list[Json]:
        """Of the calls that others have made, while the trace is open."""
        return []

    async def count_replies(self) -> int:
        return 0

    async def within(self, seconds: float, work: Awaitable[Any]) -> Any:
        """Its result or TimeoutError. The time for which the model is paused for weights does not count."""
        task = asyncio.ensure_future(work)
        due = time.monotonic() + seconds
        left = seconds
        try:
            while not (await asyncio.wait([task], timeout=left))[0]:
                if (left := due - time.monotonic() + await self._paused_seconds()) <= 0 and not task.done():
                    raise TimeoutError
                left = max(left, 0.1)
            return task.result()
        finally:
            task.cancel()

    async def _paused_seconds(self) -> float:
        """Since the trace was opened."""
        return 0


class MeshModelClient(ModelClient):
    def __init__(self, mesh: "Mesh", key: str, rollout: Rollout, limits: Limits, *, wants_tokens: bool) -> None:
        self._mesh = mesh
        self._key = key
        self._rollout = rollout
        self._limits = limits
        self._needs_trace = wants_tokens or limits.max_prompt_tokens or limits.max_sequence_tokens
        # Goes before the model server's routes while a trace is open.
        self._path = ""
        self._trace_path = f"/rollouts/{rollout.id}"
        self._paused_before = 0.0

    @property
    def rollout(self) -> Rollout:
        return self._rollout

    async def ask(self, request: Json) -> Json:
        reply = await self._mesh.call_json(
            self._key, f"{self._path}/v1/responses", dumps(request), rollout=self._rollout, headers=NO_ECHO
        )
        if not isinstance(reply.get("output"), list):
            raise MeshError(ErrorType.BAD_REPLY, "/v1/responses answered without an output", server=self._key)
        return reply

    def traced(self) -> contextlib.AbstractAsyncContextManager[None]:
        return self._tracing({}, for_others=False) if self._needs_trace and not self._path else super().traced()

    def traced_for_others(self, sampling: Json) -> contextlib.AbstractAsyncContextManager[None]:
        return self._tracing(sampling, for_others=True)

    async def base_url(self, towards: str | None = None) -> str:
        model = self._mesh.replica_for(self._key, self._rollout)
        url = (towards and model.public_url) or model.url or ""
        own = await asyncio.to_thread(_own_address, towards) if towards and not is_loopback(towards) else None
        if own and is_loopback(urlsplit(url).hostname or ""):
            message = f"is on loopback, where {towards} can't reach it; set its host to 0.0.0.0, or its public_url"
            raise MeshError(ErrorType.UNREACHABLE, message, server=self._key)
        return f"{with_host(url, own)}{self._path}/v1"

    async def replies_so_far(self) -> list[Json]:
        return (await self._trace_with_replies()).replies

    async def count_replies(self) -> int:
        return (await self._renewed()).replies

    async def _paused_seconds(self) -> float:
        return (await self._renewed()).paused_seconds - self._paused_before

    async def _renewed(self) -> OpenedTrace:
        return OpenedTrace.model_validate_json(await self._call_trace("PUT", _RENEW))

    async def _trace_with_replies(self) -> Trace:
        reply = await self._mesh.call(self._key, f"{self._trace_path}?replies=true", rollout=self._rollout)
        # Others' text may hold lone surrogates, which pydantic's own parser refuses.
        return Trace.model_validate(loads(reply))

    @contextlib.asynccontextmanager
    async def _tracing(self, sampling: Json, *, for_others: bool) -> AsyncIterator[None]:
        options = dumps(self._limits.model_dump(include=set(Limits.model_fields)) | {"sampling": sampling})
        opened = OpenedTrace.model_validate_json(await self._call_trace("PUT", {}, options))
        self._paused_before = opened.paused_seconds
        self._path = opened.path
        renewal = asyncio.create_task(renew_forever(opened.lease, lambda: self._tell_trace("PUT", _RENEW)))
        try:
            try:
                yield
            except MeshError:
                if for_others:  # Their code may have failed because the model did.
                    await self._read_trace(with_replies=True)
                raise
            await self._read_trace(with_replies=for_others)
        finally:
            renewal.cancel()
            await self._tell_trace("DELETE", {})

    async def _read_trace(self, *, with_replies: bool) -> None:
        if with_replies:
            self.trace = await self._trace_with_replies()
        else:
            self.trace = Trace.model_validate_json(await self._call_trace("GET", {}))
        if self.trace.fault:
            raise self.trace.fault.as_error()

    async def _tell_trace(self, method: str, headers: dict[str, str]) -> None:
        """If this fails, the lease ends the trace, or the next call reports that it is gone."""
        with contextlib.suppress(MeshError):
            await self._call_trace(method, headers, wait=False)

    async def _call_trace(
        self, method: str, headers: dict[str, str], body: bytes | None = None, *, wait: bool = True
    ) -> bytes:
        return await self._mesh.call(
            self._key, self._trace_path, body, method=method, rollout=self._rollout, headers=headers, wait=wait
        )


class CallersModelClient(ModelClient):
    """It is asked through `/model_response`, the one route with token ids that rLLM's trainer has too."""

    def __init__(self, mesh: "Mesh", url: str) -> None:
        self._mesh = mesh
        self._url = url
        # By response id: the messages that were sent, and the ModelOutput that came back.
        self.calls: dict[str, tuple[list[Json], Json]] = {}

    async def ask(self, request: Json) -> Json:
        body = as_rllm.request(request)
        name = "inference_api_url"
        url = urlsplit(self._url)
        # Errors name the origin, and the path holds the signature.
        path = f"{url.path}/model_response"
        origin = f"{url.scheme}://{url.netloc}"
        reply = await self._mesh.call_json(name, path, dumps(body), outside=origin)
        try:
            response = as_rllm.response(reply, request)
        except (LookupError, TypeError, AttributeError):
            raise MeshError(ErrorType.BAD_REPLY, "/model_response gave no ModelOutput", server=name) from None
        reason = reply["model_output"].get("finish_reason")
        if reason and ending_of(reason) not in (Ending.OWN, Ending.CUT):
            message = f"the reply ended with {str(reason)[:80]!r}, which is not known to be the model's doing"
            raise MeshError(ErrorType.BAD_REPLY, message, retryable=True, server=name)
        self.calls[response["id"]] = body["messages"], reply["model_output"]
        return response

    async def base_url(self, towards: str | None = None) -> str:
        return self._url


def _own_address(towards: str) -> str | None:
    """This machine's address on the way to another one. None if that is this machine, or is not known here."""
    with contextlib.suppress(OSError, UnicodeError):
        own, theirs = route_to(towards)
        return None if own == theirs or is_loopback(own) else own
    return None
