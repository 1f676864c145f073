"""One server process: start it, relay its logs, and start it again when it dies or freezes."""

import asyncio
import contextlib
import json
import logging
import signal
import sys
import time
from collections import deque
from pathlib import Path

from ng_cli.console import Terminal, label
from ng_cli.launcher.orders import BAD_CONFIG, HEARTBEAT, Orders
from ng_core.addresses import ServerInstance
from ng_core.config.settings import LaunchSettings
from ng_core.errors import RunError, UsageError
from ng_core.lifeline import kill_group
from ng_core.retry import backoff

logger = logging.getLogger(__name__)
# A process that served this long was not dying in a loop.
_STABLE_SECONDS = 10
_STOP_SECONDS = 3
_MAX_LINE = 1024 * 1024


class Replica:
    def __init__(
        self,
        instance: ServerInstance,
        orders: Orders,
        python: str | None,
        settings: LaunchSettings,
        terminal: Terminal,
        log_file: Path,
    ) -> None:
        self.instance, self.name = instance, label(instance)
        self.was_ready = asyncio.Event()
        self._orders, self._python, self._settings = orders, python or sys.executable, settings
        self._terminal, self._log_file = terminal, log_file
        self._last_lines: deque[str] = deque(maxlen=15)
        self._ready_at: float | None = None
        self._bad_config = False

    async def supervise(self) -> None:
        """Runs until it is cancelled, which stops the process, or until the server is past saving."""
        quick_deaths = 0
        while True:
            ending = await self._run_once()
            stable = self._ready_at is not None and time.monotonic() - self._ready_at > _STABLE_SECONDS
            quick_deaths = 1 if stable else quick_deaths + 1
            if any("No module named 'ng_cli'" in line for line in self._last_lines):
                raise UsageError(f"{self.name}: Rollmesh is not installed for its python, {self._python}")
            if not self.was_ready.is_set():
                raise (UsageError if self._bad_config else RunError)(self._obituary(f"did not start: it {ending}"))
            if quick_deaths > self._settings.max_restarts:
                raise RunError(self._obituary(f"keeps dying (max_restarts): it {ending}"))
            self.instance.status, self.instance.pid = "restarting", None
            self.instance.restarts += 1
            logger.warning("%s %s; restarting it", self.name, ending)
            await asyncio.sleep(backoff(quick_deaths, first=0.1))

    async def _run_once(self) -> str:
        """Run one process to its end, and say how it ended."""
        self._ready_at = None
        pipe = asyncio.subprocess.PIPE
        # -P keeps the working folder off the import path. The last argument is only for `ps`.
        command = [self._python, "-P", "-u", "-m", "ng_cli.launcher.child", self.name]
        try:
            process = await asyncio.create_subprocess_exec(
                *command,
                stdin=pipe,
                stdout=pipe,
                stderr=pipe,
                pass_fds=[self._orders.socket_fd],
                start_new_session=True,
                limit=_MAX_LINE,
            )
        except OSError as error:
            return f"could not run {self._python}: {error.strerror}"
        assert process.stdin and process.stdout and process.stderr
        self.instance.pid = process.pid
        with contextlib.suppress(RuntimeError, OSError):  # It has exited already, and its log says why.
            process.stdin.write(json.dumps(self._orders.model_dump()).encode() + b"\n")
        logs = asyncio.create_task(self._relay_logs(process.stderr))
        watchdog = asyncio.create_task(self._watch(process.stdout, process.pid))
        try:
            await process.wait()
        except asyncio.CancelledError:
            with contextlib.suppress(ProcessLookupError, TimeoutError):
                process.terminate()
                await asyncio.wait_for(process.wait(), _STOP_SECONDS)
            raise
        finally:
            kill_group(process.pid)
            await asyncio.wait([logs, watchdog], timeout=1)
            process.stdin.close()
            for task in (logs, watchdog):
                task.cancel()
        if watchdog.done() and (verdict := watchdog.result()):
            return verdict
        code = process.returncode or 0
        return f"was killed by signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"exited with status {code}"

    async def _watch(self, reports: asyncio.StreamReader, pid: int) -> str | None:
        # Counted in short waits, so that a launcher that was itself suspended does not blame the server.
        silence = 0
        while True:
            try:
                report = await asyncio.wait_for(reports.readline(), 1)
            except TimeoutError:
                silence += 1
                setting = "unresponsive_timeout" if self._ready_at else "startup_timeout"
                if silence >= getattr(self._settings, setting):
                    kill_group(pid)
                    return f"was silent for {silence} s ({setting}) and was killed"
                continue
            if not report:
                return None
            self._bad_config = report == BAD_CONFIG
            if report == HEARTBEAT:
                silence, self._ready_at = 0, self._ready_at or time.monotonic()
                self.instance.status = "ready"
                self.was_ready.set()

    async def _relay_logs(self, stream: asyncio.StreamReader) -> None:
        while True:
            try:
                data = await stream.readline()
            except ValueError:
                data = b"(a line of over 1 MiB was left out)"
            if not data:
                return
            # Of a progress bar that redraws itself, only the last state is worth a line.
            line = self._terminal.clean(data.decode(errors="replace").rstrip().rpartition("\r")[2])
            self._last_lines.append(line)
            # A full disk or a closed terminal must not block the server on its own log.
            with contextlib.suppress(OSError), self._log_file.open("a", encoding="utf-8") as file:
                file.write(f"{time.strftime('%Y-%m-%d %H:%M:%S')} {line}\n")
            with contextlib.suppress(OSError):
                self._terminal.server_line(self.name, line)

    def _obituary(self, what: str) -> str:
        if self._bad_config:
            return f"{self.name}: " + "\n".join(self._last_lines).rpartition("ERROR ")[2]
        lines = "".join(f"\n  {line}" for line in self._last_lines)
        return f"{self.name} {what}" + (f". Its last lines in {self._log_file}:{lines}" if lines else "")
