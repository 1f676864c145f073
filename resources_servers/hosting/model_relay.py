"""Carry a sandbox's HTTP calls to one rollout's URL, and the replies back. No call can lead anywhere else."""

import asyncio
import base64
import contextlib
import re

from ng_core.client.http import HttpClient, HttpReply, NoReply, NotSent
from ng_core.jsontext import MAX_BODY_BYTES, dumps, loads
from ng_core.protocol.error_types import ErrorType
from ng_core.protocol.errors import MeshError, bad_request
from ng_core.protocol.picture_parts import addresses_in
from resources_servers.hosting.sandbox_client import Sandbox
from resources_servers.hosting.sandbox_wire import RelayedCall

# Without escapes, and with no part that starts with a dot, a path can't climb out of the URL that it is added to.
_TARGET = re.compile(r"(/[\w:-][\w.:-]*)+(\?[\w.=&%,+-]*)?", re.ASCII)
_JSON = {"content-type": "application/json"}
_REPLY_HEADERS = ("content-type", "retry-after")


def _refusal_of(target: str, body: bytes | None) -> MeshError | None:
    if not _TARGET.fullmatch(target):
        return MeshError(ErrorType.NOT_FOUND, "this address serves only the model's routes, such as /v1/models")
    # The model server refuses a body that is malformed, and notes that in the trace.
    with contextlib.suppress(ValueError):
        # An endpoint would read the address for the sandbox, which may have no network itself.
        if body and any(addresses_in(loads(body))):
            return bad_request("a picture from a sandbox must be a data URL; no file or address is read for it")
    return None


class ModelRelay:
    """The model server trusts this process, so it gets a call's path and body but none of its headers."""

    def __init__(self, sandbox: Sandbox) -> None:
        self._sandbox = sandbox
        self._http = HttpClient(MAX_BODY_BYTES)
        self._calls: dict[int, asyncio.Task[None]] = {}
        self._frozen = False
        self.replies = 0
        # It gets the first error that is neither the sandbox's doing nor in the model's trace.
        self.fault = asyncio.Future[MeshError]()

    async def open(self) -> str:
        """Its address inside the sandbox."""
        return f"http://127.0.0.1:{(await self._sandbox.ask('/relay/open'))['port']}"

    async def serve(self, model_url: str) -> None:
        try:
            while True:
                call = RelayedCall.model_validate(await self._sandbox.ask("/relay/next"))
                if not self._frozen:
                    self._take(call, model_url)
        except MeshError as error:
            self._note(error)

    def freeze(self) -> None:
        """From now on nothing passes either way. So a harness that is killed abandons no call at the model."""
        self._frozen = True

    async def finish_calls(self) -> None:
        """Wait for the calls in progress if their sender was killed. If it left by itself, it has abandoned them."""
        if self._frozen and self._calls:
            await asyncio.wait(self._calls.values())

    async def aclose(self) -> None:
        for call in self._calls.values():
            call.cancel()
        await self._http.close()
        with contextlib.suppress(MeshError):  # Then it ends with the sandbox.
            await self._sandbox.ask("/relay/close")

    def _take(self, call: RelayedCall, model_url: str) -> None:
        if call.event == "request":
            task = self._calls[call.number] = asyncio.create_task(self._carry(call, model_url))
            task.add_done_callback(lambda _: self._calls.pop(call.number))
        elif call.event == "too_large":
            self._note(MeshError(ErrorType.TOO_LARGE, "a request to the model is over max_body_bytes"))
        elif call.number in self._calls:
            self._calls[call.number].cancel()

    async def _carry(self, call: RelayedCall, model_url: str) -> None:
        async def pass_on(piece: HttpReply, *, last: bool = False) -> None:
            headers = {name: piece.headers[name] for name in _REPLY_HEADERS if name in piece.headers}
            await self._reply(call, piece.status, headers, piece.body, last=last)

        body = base64.b64decode(call.body) if call.method == "POST" else None
        if refusal := _refusal_of(call.target, body):
            await self._reply(call, refusal.status, _JSON, dumps({"error": refusal.to_json()}), last=True)
            return
        try:
            reply = await self._http.send(model_url + call.target, body, _JSON, method=call.method, on_piece=pass_on)
        except (NotSent, NoReply) as error:
            self._note(MeshError(ErrorType.CONNECTION_LOST, f"a call from the sandbox to the model failed: {error}"))
            return
        if call.method == "POST" and reply.status == 200:
            self.replies += 1
        await pass_on(reply, last=True)

    async def _reply(self, call: RelayedCall, status: int, headers: dict[str, str], body: bytes, *, last: bool) -> None:
        if self._frozen:
            return
        piece = {"status": status, "headers": headers, "body": base64.b64encode(body).decode(), "last": last}
        try:
            await self._sandbox.ask("/relay/reply", number=call.number, **piece)
        except MeshError as error:
            self._note(error)

    def _note(self, error: MeshError) -> None:
        # A sandbox that its own programs have wrecked ends the harness too, and that is an outcome of the episode.
        if error.type == ErrorType.SANDBOX_BROKEN:
            self.freeze()
        elif not self.fault.done():
            self.fault.set_result(error)
