"""Launch an inference engine and start it again when it dies or freezes. Its output goes to this server's log."""

import asyncio
import logging
import os
import shutil
import socket
import sys
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

import psutil

from models_servers.hosted.upstream import Endpoint, UpstreamError
from models_servers.tokens.engine_gpus import gpus_seen_by
from models_servers.tokens.engine_key import KEY_FOLDER, require_locked
from models_servers.tokens.engine_orders import READER_FOLDER
from models_servers.tokens.engine_silence import LOOKS, SILENT_SECONDS
from ng_core.config.settings import LOOPBACK
from ng_core.lifeline import kill_group, kill_on_close
from ng_core.protocol.errors import UsageError

logger = logging.getLogger(__name__)
# After this many deaths in a row, each within the time below of being ready, the model server itself gives up.
_MAX_QUICK_DEATHS = 3
_STABLE_SECONDS = 60
_RESTART_SECONDS = 1800


def device_slices(visible: str | None, engines: int, size: int) -> list[dict[str, str]]:
    """What each engine adds to its environment, given CUDA_VISIBLE_DEVICES. An empty one means the CPU."""
    if visible == "":
        return [{}] * engines
    devices = visible.split(",") if visible else [str(number) for number in range(engines * size)]
    if len(devices) < engines * size:
        need = f"{engines} engine(s) with tp_size {size} need {engines * size} GPUs"
        raise UsageError(f"{need}, but CUDA_VISIBLE_DEVICES is {visible}")
    if engines == 1:
        return [{}]
    return [{"CUDA_VISIBLE_DEVICES": ",".join(devices[at * size :][:size])} for at in range(engines)]


class EngineProcess:
    def __init__(self, name: str, python: str | None, environment: dict[str, str]) -> None:
        self._name = name
        self._python = os.path.expanduser(python or sys.executable)
        self._environment = environment
        # Engines can't take a socket. One that is bound but not listening keeps others from being given its port.
        self._reservation = socket.socket()
        self._reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._reservation.bind((LOOPBACK, 0))
        self.port: int = self._reservation.getsockname()[1]
        self.url = f"http://{LOOPBACK}:{self.port}"
        self.ready = asyncio.Event()
        # The process group's id, while it runs.
        self._group: int | None = None

    async def visible_gpus(self) -> list[str]:
        return await gpus_seen_by(self._python, self.environment({}))

    def environment(self, defaults: dict[str, str]) -> dict[str, str]:
        # An engine calls itself as it starts, and must not ask a proxy for that.
        others = os.environ.get("no_proxy") or os.environ.get("NO_PROXY", "")
        direct = dict.fromkeys(("NO_PROXY", "no_proxy"), others if others == "*" else f"{LOOPBACK},localhost,{others}")
        environment = os.environ | direct | defaults | self._environment
        # It builds kernels with a bare `ninja`, which is installed beside its interpreter.
        folder = os.path.dirname(os.path.abspath(shutil.which(self._python) or self._python))
        environment["PATH"] = os.pathsep.join([folder, environment.get("PATH") or os.defpath])
        environment["PYTHONPATH"] = os.pathsep.join(
            filter(None, [environment.get("PYTHONPATH"), READER_FOLDER, KEY_FOLDER])
        )
        return environment

    @asynccontextmanager
    async def running(self, arguments: list[str], defaults: dict[str, str], endpoint: Endpoint) -> AsyncIterator[None]:
        self._supervisor = asyncio.create_task(self._supervise(arguments, self.environment(defaults), endpoint))
        try:
            yield
        finally:
            self._supervisor.cancel()
            await asyncio.wait([self._supervisor])
            self._reservation.close()

    async def started(self) -> None:
        ready = asyncio.create_task(self.ready.wait())
        try:
            await asyncio.wait([self._supervisor, ready], return_when=asyncio.FIRST_COMPLETED)
        finally:
            ready.cancel()
        if self._supervisor.done():
            self._supervisor.result()

    def kill(self, reason: str) -> None:
        """It is then started again, as after any death."""
        if self._group:
            logger.warning("%s at %s is killed: %s", self._name, self.url, reason)
            self.ready.clear()
            kill_group(self._group)

    async def _kill_once_frozen(self, pid: int) -> None:
        """Unlike silence, this also tells a frozen worker from one that loads weights."""
        looks = 0
        while looks < LOOKS:
            await asyncio.sleep(SILENT_SECONDS / LOOKS)
            looks = looks + 1 if await asyncio.to_thread(_has_stopped_process, pid) else 0
        self.kill(f"one of its processes has been frozen for {SILENT_SECONDS:g} s")

    async def _supervise(self, arguments: list[str], environment: dict[str, str], endpoint: Endpoint) -> None:
        quick_deaths = 0
        has_served = False
        while quick_deaths < _MAX_QUICK_DEATHS:
            status, ready_at = await self._run_once(arguments, environment, endpoint)
            if not (has_served := has_served or ready_at is not None):
                raise UsageError(f"{self._name} exited with status {status} before it was ready; its log is above")
            quick_deaths = 0 if ready_at and time.monotonic() - ready_at > _STABLE_SECONDS else quick_deaths + 1
            logger.warning("%s exited with status %d", self._name, status)
        logger.error("%s keeps dying", self._name)
        os._exit(1)

    async def _run_once(
        self, arguments: list[str], env: dict[str, str], endpoint: Endpoint
    ) -> tuple[int, float | None]:
        """Its exit status, and when it became ready. It has its own group, so that its workers end with it."""
        lifeline, held = os.pipe()
        try:
            process = await asyncio.create_subprocess_exec(
                self._python, *arguments, stdin=lifeline, env=env, start_new_session=True
            )
        except OSError as error:
            raise UsageError(f"can't run engine_python, {self._python}: {error.strerror}") from None
        kill_on_close(lifeline, process.pid)
        os.close(lifeline)
        self._group = process.pid
        watching = asyncio.create_task(self._kill_once_frozen(process.pid))
        ready_at = None
        deadline = time.monotonic() + _RESTART_SECONDS
        try:
            while process.returncode is None and ready_at is None:
                try:
                    await endpoint.call("health", None, None)
                    await require_locked(self._name, self.url)
                    ready_at = time.monotonic()
                    self.ready.set()
                except (UpstreamError, ConnectionError):
                    if time.monotonic() > deadline:
                        kill_group(process.pid)
                    await asyncio.sleep(0.5)
            return await process.wait(), ready_at
        finally:
            watching.cancel()
            self._group = None
            self.ready.clear()
            kill_group(process.pid)
            os.close(held)


def _has_stopped_process(pid: int) -> bool:
    with suppress(psutil.Error):
        engine = psutil.Process(pid)
        for process in (engine, *engine.children(recursive=True)):
            with suppress(psutil.Error):
                if process.status() == psutil.STATUS_STOPPED:
                    return True
    return False
