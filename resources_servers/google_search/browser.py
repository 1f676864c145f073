"""Reads web pages. Their text is extracted in processes, which a hostile page can't keep busy for long."""

import asyncio
import json
import os
import signal
import sys
from asyncio.subprocess import PIPE, Process
from contextlib import suppress

from ng_core import ToolError
from ng_core.protocol.errors import MeshError
from resources_servers.google_search.config import SearchConfig

_COMMAND = (sys.executable, "-P", "-m", "resources_servers.google_search.extraction")


class Browser:
    def __init__(self, config: SearchConfig) -> None:
        self._config = config
        self._places = asyncio.Semaphore(min(4, os.cpu_count() or 1))
        self._idle: list[Process] = []

    async def read(self, url: str) -> str:
        from resources_servers.google_search.download import download  # Validating a config needs no aiohttp.

        page, limit = await download(url, self._config), self._config.max_page_chars
        header = json.dumps([len(page.data), page.charset, page.is_html, self._config.browse_timeout])
        async with self._places:
            text = (await self._extract(f"{header}\n".encode() + page.data)).strip()
        return f"{text[:limit]}\n[Cut after {limit} characters]" if len(text) > limit else text or "No text found."

    async def aclose(self) -> None:
        await asyncio.gather(*map(_end, self._idle))

    async def _extract(self, job: bytes) -> str:
        self._idle = [worker for worker in self._idle if worker.returncode is None]
        spawn = asyncio.create_subprocess_exec
        worker = self._idle.pop() if self._idle else await spawn(*_COMMAND, stdin=PIPE, stdout=PIPE, limit=1 << 30)
        assert worker.stdin and worker.stdout
        try:
            worker.stdin.write(job)
            if (line := await worker.stdout.readline()).endswith(b"\n"):
                self._idle.append(worker)
                return str(json.loads(line))
            status = await worker.wait()
        except BaseException:
            await _end(worker)
            raise
        if status in (-signal.SIGPROF, -signal.SIGSEGV):
            raise ToolError("the page is too complex to read")
        raise MeshError("extractor_lost", f"the process that reads pages ended with status {status}", retryable=True)


async def _end(worker: Process) -> None:
    with suppress(ProcessLookupError):
        worker.kill()
    await worker.wait()
