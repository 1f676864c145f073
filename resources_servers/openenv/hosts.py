"""Where a rollout's environment runs: in a process that is forked for it, or behind a URL."""

import asyncio
import contextlib
import os
import sys
import tempfile
from collections.abc import AsyncIterator
from dataclasses import dataclass
from pathlib import Path

import psutil

from ng_core.jsontext import dumps, loads
from ng_core.protocol.errors import UsageError, state_lost
from resources_servers.openenv.config import OpenEnvConfig
from resources_servers.openenv.folders import app_of, installed_folder, is_environment, runs_the_models_code

_NO_TELEMETRY = {
    "ENABLE_WEB_INTERFACE": "false",
    "FASTMCP_CHECK_FOR_UPDATES": "off",
    "GRADIO_ANALYTICS_ENABLED": "False",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}
_POLL_SECONDS = 0.05


@dataclass(frozen=True)
class Address:
    url: str
    headers: dict[str, str]


class RunningHost:
    """All rollouts share one server, on which each has a session."""

    def __init__(self, address: Address) -> None:
        self._address = address

    @contextlib.asynccontextmanager
    async def server(self, seed: int | None) -> AsyncIterator[Address]:
        yield self._address

    async def aclose(self) -> None:
        pass


class LaunchedHost:
    """Each rollout gets a server of its own from `fork_server`, which is started again if it has ended."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._private = tempfile.TemporaryDirectory(prefix="ng_openenv_")
        self._socket = Path(self._private.name, "forks")
        self._process: asyncio.subprocess.Process | None = None
        self._starting = asyncio.Lock()

    @contextlib.asynccontextmanager
    async def server(self, seed: int | None) -> AsyncIterator[Address]:
        await self._ensure_started()
        with contextlib.ExitStack() as stack:
            try:
                reader, writer = await asyncio.open_unix_connection(self._socket)
                stack.callback(writer.close)
                writer.write(dumps(seed) + b"\n")
                fork = loads(await reader.readuntil())
                stack.callback(_kill_with_children, psutil.Process(fork["pid"]))
            except (OSError, asyncio.IncompleteReadError, psutil.NoSuchProcess) as error:
                raise state_lost(f"no process could be forked for {self._folder.name}: {error}") from None
            yield Address(f"http://127.0.0.1:{fork['port']}", {"Authorization": f"Bearer {fork['token']}"})

    async def aclose(self) -> None:
        if self._process:
            with contextlib.suppress(ProcessLookupError):
                self._process.kill()
            await self._process.wait()
        self._private.cleanup()

    async def _ensure_started(self) -> None:
        async with self._starting:
            if self._process is None or self._process.returncode is not None:
                self._socket.unlink(missing_ok=True)
                program = ["-P", str(Path(__file__).with_name("fork_server.py"))]
                arguments = [str(self._folder), app_of(self._folder), str(self._socket)]
                self._process = await asyncio.create_subprocess_exec(
                    sys.executable, *program, *arguments, stdin=asyncio.subprocess.PIPE, env=os.environ | _NO_TELEMETRY
                )
            while not self._socket.exists():
                if self._process.returncode is not None:
                    raise UsageError(f"the environment in {self._folder} did not start; its own message is above")
                await asyncio.sleep(_POLL_SECONDS)


Host = RunningHost | LaunchedHost


def host_for(config: OpenEnvConfig) -> Host:
    if config.env_url:
        headers = {name: value.get_secret_value() for name, value in config.env_headers.items()}
        return RunningHost(Address(config.env_url, headers))
    folder = _folder_for(config)
    if runs_the_models_code(folder):
        raise UsageError(
            f"{folder.name} executes what the model writes, so it is not launched outside a container. "
            "Start its image yourself, and set env_url"
        )
    return LaunchedHost(folder)


def _folder_for(config: OpenEnvConfig) -> Path:
    if config.env_path:
        if not is_environment(config.env_path):
            raise UsageError(f"env_path: {config.env_path} has neither server/app.py nor openenv.yaml")
        return config.env_path.resolve()
    if not config.env_name:
        raise UsageError("choose an environment with env_path, env_name or env_url")
    if not (folder := installed_folder(config.env_name)):
        raise UsageError(f"env_name: no OpenEnv environment '{config.env_name}' is installed for {sys.executable}")
    return folder


def _kill_with_children(process: psutil.Process) -> None:
    """A fork ends by itself when its caller hangs up, but not while native code holds it."""
    with contextlib.suppress(psutil.NoSuchProcess):
        for member in [*process.children(recursive=True), process]:
            with contextlib.suppress(psutil.NoSuchProcess):
                member.kill()
