"""NeMo Gym's process: start it, call it, and end ours with it, so that the launcher restarts the two together.

It is never started again under the same process of ours. So no session outlives the state that it stands for.
"""

import asyncio
import contextlib
import json
import logging
import os
import secrets
import shlex
import socket
import sys
from collections.abc import AsyncIterator, Mapping

from ng_core.background import alongside
from ng_core.client.addresses import BACKLOG
from ng_core.client.http import HttpClient, HttpReply, NoReply, NotSent, UnreadableReply
from ng_core.config.dump import to_yaml
from ng_core.config.settings import LOOPBACK
from ng_core.config.tree import map_leaves
from ng_core.jsontext import Json
from ng_core.protocol.error_types import ErrorType
from ng_core.protocol.errors import MeshError, UsageError, state_lost
from ng_core.server.base import Context
from resources_servers.nemo_gym.command import command_for, environment_for
from resources_servers.nemo_gym.config import NemoGymConfig
from resources_servers.nemo_gym.requirements import missing_requirements

logger = logging.getLogger(__name__)
_PROBE_SECONDS = 1
_STOP_SECONDS = 2


class NemoGymProcess:
    def __init__(self, config: NemoGymConfig, context: Context) -> None:
        self._config = config
        self._key = context.key
        self._secret = secrets.token_hex(16)
        # We hold it too, so that nobody else can take the port between that process's end and ours.
        self._socket = socket.create_server((LOOPBACK, 0), backlog=BACKLOG)
        self._port: int = self._socket.getsockname()[1]
        self._silent_seconds = 0
        self._http = HttpClient(2 * context.max_body_bytes)

    @contextlib.asynccontextmanager
    async def running(self, model_blocks: Json) -> AsyncIterator[None]:
        process = await self._start(model_blocks)
        try:
            await self._await_ready(process)
            with alongside(self._exit_with(process), self._kill_if_silent(process)):
                yield
        finally:
            await self._http.close()
            with contextlib.suppress(ProcessLookupError, TimeoutError):
                process.terminate()
                await asyncio.wait_for(process.wait(), _STOP_SECONDS)
            self._socket.close()

    async def send(self, path: str, body: bytes | None = None, headers: Mapping[str, str] | None = None) -> HttpReply:
        """POST `body`, or GET without one. Any status is a reply."""
        own = {"content-type": "application/json", "authorization": f"Bearer {self._secret}"}
        try:
            reply = await self._http.send(f"http://{LOOPBACK}:{self._port}{path}", body, {**own, **(headers or {})})
        except UnreadableReply as error:
            raise MeshError(ErrorType.BAD_REPLY, f"/{path.rpartition('/')[2]}: {error}") from None
        except (NotSent, NoReply) as error:
            raise state_lost(f"NeMo Gym's process gave no reply: {error}") from None
        self._silent_seconds = 0
        return reply

    async def _start(self, model_blocks: Json) -> asyncio.subprocess.Process:
        config = self._config
        orders = {
            "key": self._key,
            "config": self._their_config(model_blocks),
            "fields": list(config.model_extra or ()),
            "program": str(config.program),
            "socket_fd": self._socket.fileno(),
            "secret": self._secret,
            "verbose": logger.isEnabledFor(logging.DEBUG),
        }
        # It stays in our process group, which the launcher kills as a whole.
        process = await asyncio.create_subprocess_exec(
            *command_for(config),
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            cwd=config.program.parent,
            env=environment_for(config),
            pass_fds=[self._socket.fileno()],
        )
        assert process.stdin
        process.stdin.write(json.dumps(orders).encode() + b"\n")
        process.stdin.close()
        return process

    def _their_config(self, model_blocks: Json) -> str:
        fields = self._config.fields_for_nemo_gym() | {"host": LOOPBACK, "port": self._port}
        whole = {
            "dry_run": False,
            # It has the server pass the rollout's id on to its models.
            "observability_enabled": True,
            # The address is required, and never called.
            "head_server": {"host": LOOPBACK, "port": self._port},
            self._key: {"resources_servers": {self._config.nemo_gym_server: fields}},
            **model_blocks,
        }
        # The values are resolved already, and NeMo Gym would interpolate them again.
        return to_yaml(map_leaves(whole, lambda _, leaf: leaf.replace("${", r"\${") if isinstance(leaf, str) else leaf))

    async def _await_ready(self, process: asyncio.subprocess.Process) -> None:
        """The first call waits in the socket's queue until the server takes it."""
        with alongside(self.send("/health")) as [answer], alongside(process.wait()) as [ending]:
            await asyncio.wait([answer, ending], return_when=asyncio.FIRST_COMPLETED)
            if answer.done() and not answer.exception():
                return
        with contextlib.suppress(ProcessLookupError):
            process.kill()
        assert process.stdout
        reason = " ".join((await process.stdout.read(4096)).decode(errors="replace").split())
        raise UsageError(self._why_not_started(reason or f"it exited with status {await process.wait()}"))

    def _why_not_started(self, reason: str) -> str:
        config = self._config
        message = f"NeMo Gym's {config.nemo_gym_server} did not start: {reason}"
        if missing := missing_requirements(config.package, config.nemo_gym_server):
            install = shlex.join(["uv", "pip", "install", "--python", str(config.package.python), *missing])
            return f"{message}. It lists packages that are not installed: {install}"
        if config.is_sandboxed:
            return f"{message}. It was started in a bubblewrap sandbox, because it runs the model's code"
        return message

    async def _exit_with(self, process: asyncio.subprocess.Process) -> None:
        status = await process.wait()
        logger.error("NeMo Gym's process has ended with status %d, and its sessions with it", status)
        sys.stderr.flush()
        os._exit(1)

    async def _kill_if_silent(self, process: asyncio.subprocess.Process) -> None:
        """Silence is counted in short waits, so that the time for which we were suspended ourselves is left out."""
        while True:
            await asyncio.sleep(_PROBE_SECONDS)
            with alongside(self._probe()) as probes:
                while not (await asyncio.wait(probes, timeout=_PROBE_SECONDS))[0]:
                    self._silent_seconds += _PROBE_SECONDS
                    if self._silent_seconds >= self._config.unresponsive_timeout:
                        logger.error(
                            "NeMo Gym's process was silent for %d s (unresponsive_timeout)", self._silent_seconds
                        )
                        process.kill()
                        return

    async def _probe(self) -> None:
        with contextlib.suppress(MeshError):
            await self.send("/health")
