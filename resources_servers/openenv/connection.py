"""OpenEnv's WebSocket protocol, in which a connection is a session with an environment of its own.

OpenEnv's client is not used, because it turns every error into text, and needs the whole library even for a URL.
"""

import asyncio
import contextlib
from typing import Any, Literal

from aiohttp import ClientError, ClientWebSocketResponse, WSMsgType
from pydantic import Field, ValidationError

from ng_core.jsontext import Json, dumps, loads
from ng_core.protocol.body import Body
from ng_core.protocol.error_types import ErrorType
from ng_core.protocol.errors import MeshError, describe_invalid, state_lost

_CLOSE_SECONDS = 5


class StepResult(Body):
    observation: Json
    reward: float | None = Field(default=None, allow_inf_nan=False)
    done: bool = False


class Refusal(Body):
    """The data of an error message."""

    code: str
    message: str
    # Pydantic's, if the code is VALIDATION_ERROR.
    errors: list[Json] = Field(default_factory=list)

    def as_failure(self) -> MeshError:
        details = "".join(f"; {problem.get('loc')}: {problem.get('msg')}" for problem in self.errors[:5])
        return MeshError(ErrorType.ENVIRONMENT_ERROR, f"the environment reports {self.code}: {self.message}{details}")


class Connection:
    """It never reconnects, because the new session would have lost the episode."""

    def __init__(self, socket: ClientWebSocketResponse) -> None:
        self._socket = socket
        # None stands for the connection's end.
        self._received = asyncio.Queue[str | None]()
        self._reader = asyncio.create_task(self._read())

    async def send(self, kind: Literal["reset", "step"], data: Json) -> StepResult | Refusal:
        # A server that is full has said so and hung up already.
        with contextlib.suppress(OSError, ClientError):
            await self._socket.send_str(dumps({"type": kind, "data": data}).decode())
        text = await self._received.get()
        if text is None:
            self._received.put_nowait(None)
            raise state_lost(f"the connection to the OpenEnv environment was lost (code {self._socket.close_code})")
        return _parse(text)

    async def aclose(self) -> None:
        """The server hangs up once it has closed the environment and made room for another."""
        with contextlib.suppress(OSError, ClientError):
            await self._socket.send_str('{"type": "close"}')
            await asyncio.wait([self._reader], timeout=_CLOSE_SECONDS)
        self._reader.cancel()
        await self._socket.close()

    async def _read(self) -> None:
        """Pings are answered only during a read, and a server hangs up on a client that leaves one unanswered."""
        try:
            while (message := await self._socket.receive()).type is WSMsgType.TEXT:
                self._received.put_nowait(message.data)
        finally:
            self._received.put_nowait(None)


class _Message(Body):
    type: Literal["observation", "error"]
    data: Any


def _parse(text: str) -> StepResult | Refusal:
    try:
        message = _Message.model_validate(loads(text))
        return (Refusal if message.type == "error" else StepResult).model_validate(message.data)
    except ValueError as error:
        problem = describe_invalid(error) if isinstance(error, ValidationError) else "it is not JSON"
        raise MeshError(ErrorType.BAD_REPLY, f"the environment's reply is not OpenEnv's: {problem}") from None
