"""The server's side of the worker, the process that has loaded the task and forks for each rollout."""

import asyncio
import contextlib
import socket
import subprocess
import sys
import threading

from pydantic import BaseModel

from agent_servers.catalogue import Entry
from agent_servers.inspect_agent.config import InspectConfig
from ng_core.jsontext import Json, dumps, loads
from ng_core.protocol.body import ErrorDetail
from ng_core.protocol.error_types import ErrorType
from ng_core.protocol.errors import MeshError, UsageError

# For a rollout that has been cancelled to remove its sandbox.
CLEANUP_SECONDS = 60


class Order(BaseModel):
    """What a rollout's process is to play."""

    key: str
    policy_url: str
    other_urls: dict[str, str]
    # The sampling settings that the run has chosen, which win over the task's.
    settings: list[str]


class Runner:
    def __init__(self, config: InspectConfig) -> None:
        self._config = config
        self._restarting = asyncio.Lock()
        self.entries = self._start()

    async def play(self, order: Order) -> Json:
        """Cancelling this closes the rollout's socket, which tells its process to clean up and end."""
        async with self._restarting:
            if self._worker.poll() is not None:
                self._control.close()
                await asyncio.to_thread(self._start)
        ours, theirs = socket.socketpair()
        # If the worker has just died, the reply is empty.
        with theirs, contextlib.suppress(OSError):
            socket.send_fds(self._control, [b"."], [theirs.fileno()])
        reader, writer = await asyncio.open_unix_connection(sock=ours)
        try:
            writer.write(order.model_dump_json().encode() + b"\n")
            reply = loads(await reader.read())
        except (OSError, ValueError):
            raise MeshError(ErrorType.ENVIRONMENT_ERROR, "the rollout's process has died", retryable=True) from None
        finally:
            writer.close()
        if "error" in reply:
            raise ErrorDetail.model_validate(reply["error"]).as_error()
        episode: Json = reply["episode"]
        return episode

    def close(self) -> None:
        self._control.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._worker.wait(CLEANUP_SECONDS)

    def _start(self) -> list[Entry]:
        control, theirs = socket.socketpair()
        with theirs:
            command = [sys.executable, "-P", "-m", "agent_servers.inspect_agent.worker", str(theirs.fileno())]
            worker = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=2, pass_fds=[theirs.fileno()])
        fields = self._config.model_dump(mode="json", include=InspectConfig.own_fields())
        control.sendall(dumps(fields) + b"\n")
        with control.makefile("rb") as replies:
            loaded = loads(replies.readline() or b'{"refusal": "the process that loads the task has died"}')
        if "refusal" in loaded:
            control.close()
            worker.wait()
            raise UsageError(loaded["refusal"])
        self._control = control
        self._worker = worker
        return [Entry(**entry) for entry in loaded["entries"]]


_runners: dict[str, Runner] = {}
_starting = threading.Lock()


def runner_for(config: InspectConfig) -> Runner:
    """The server and both of its splits share one load of the task."""
    with _starting:
        if (key := config.model_dump_json()) not in _runners:
            _runners[key] = Runner(config)
        return _runners[key]
