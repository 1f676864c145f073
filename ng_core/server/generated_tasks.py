"""Serves the rows of an implementation's `generate_tasks`, a page at a time."""

import asyncio
import hashlib
import inspect
import json
import logging
import tempfile
import time
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import IO, Literal

from pydantic import NonNegativeInt, PositiveInt

from ng_core.datasets.columns import Columns
from ng_core.datasets.python_rows import row_as_json
from ng_core.datasets.tasks import PARAMS, PROMPT_COLUMNS
from ng_core.hooks import Hooks
from ng_core.protocol.error_types import ErrorType
from ng_core.protocol.errors import MeshError, UsageError
from ng_core.server.base import Server
from ng_core.server.call import BinaryReply
from ng_core.server.routes import Route

logger = logging.getLogger(__name__)
Split = Literal["train", "validation"]
MAX_ROWS = 1_000_000
MAX_BYTES = 4 << 30
_PAGE_BYTES = 1 << 20
_BATCH_SECONDS = 0.01


class GeneratedTasks:
    def __init__(self, server: Server) -> None:
        self._server = server
        self._writes_prompts = Hooks.of(server.implementation()).writes_prompts
        # A split waits in an unnamed file, so a large one takes little memory.
        self._files: dict[tuple[Split, int | None], IO[bytes]] = {}
        self._generating = asyncio.Lock()
        # One, because objects such as a SQLite connection are bound to theirs.
        self._thread = ThreadPoolExecutor(1)

    def route(self) -> Route:
        return Route("GET", "/generated_tasks/{split}", self.page, limited=False, response_class=BinaryReply)

    async def page(self, split: Split, offset: NonNegativeInt = 0, limit: PositiveInt | None = None) -> BinaryReply:
        """The split as JSON lines, from the byte `offset` on. An empty page is its end."""
        async with self._generating:
            if (split, limit) not in self._files:
                self._files[split, limit] = await self._generate(split, limit)
        file = self._files[split, limit]
        file.seek(min(offset, MAX_BYTES))
        return BinaryReply(file.read(min(_PAGE_BYTES, self._server.context.max_body_bytes)))

    async def _generate(self, split: Split, limit: int | None) -> IO[bytes]:
        file = tempfile.TemporaryFile()  # noqa: SIM115
        try:
            held_out = {_digest(line) async for line in self._lines("validation")} if split == "train" else set()
            kept = 0
            left_out = 0
            async for line in self._lines(split):
                if held_out and _digest(line) in held_out:
                    left_out += 1
                    continue
                file.write(line)
                kept += 1
                if kept == limit:
                    break
        except (Exception, SystemExit) as error:
            cause = str(error) if isinstance(error, UsageError) else f"{type(error).__name__}: {error}"
            raise MeshError(ErrorType.ENVIRONMENT_ERROR, f"generate_tasks failed: {cause}") from error
        if left_out and not file.tell():
            message = "generate_tasks gives only rows of the validation split for training; make them depend on `split`"
            raise MeshError(ErrorType.ENVIRONMENT_ERROR, message)
        if left_out:
            logger.warning("%d generated rows are left out of training, because validation has them too", left_out)
        return file

    async def _lines(self, split: Split) -> AsyncIterator[bytes]:
        count = 0
        size = 0
        async for row in self._rows_as_json(split):
            line = (_with_request(row) if self._writes_prompts else row).encode() + b"\n"
            count += 1
            size += len(line)
            if count > MAX_ROWS or size > MAX_BYTES:
                raise UsageError(f"the {split} split has over {MAX_ROWS} rows or {MAX_BYTES >> 30} GB; it must end")
            yield line

    async def _rows_as_json(self, split: Split) -> AsyncIterator[str]:
        """A `def` runs in a thread, in batches, so that the server goes on answering."""
        generate = self._server.implementation().generate_tasks  # type: ignore[attr-defined]
        loop = asyncio.get_running_loop()
        rows = await loop.run_in_executor(self._thread, generate, self._server.config, split)
        if inspect.isawaitable(rows):
            rows = await rows
        if inspect.isasyncgen(rows):
            async for row in rows:
                yield row_as_json(row, "a row")
                await asyncio.sleep(0)
            return
        if isinstance(rows, Mapping | str) or not isinstance(rows, Iterable):
            raise UsageError(f"it must yield rows, but has returned a {type(rows).__name__}")
        texts = (row_as_json(row, "a row") for row in rows)
        while batch := await loop.run_in_executor(self._thread, _next_batch, texts):
            for text in batch:
                yield text


def _next_batch(texts: Iterator[str]) -> list[str]:
    """It goes by time, so that few slow rows are made beyond a caller's limit."""
    batch = []
    due = time.monotonic() + _BATCH_SECONDS
    for text in texts:
        batch.append(text)
        if time.monotonic() > due:
            break
    return batch


def _with_request(text: str) -> str:
    """Say outright that the row has no prompt, because the caller may not know that it needs none."""
    row = json.loads(text)
    has_prompt = any(Columns(row).present((PARAMS, *PROMPT_COLUMNS)))
    return text if has_prompt else json.dumps(row | {PARAMS: {"input": []}})


def _digest(line: bytes) -> bytes:
    return hashlib.sha256(json.dumps(json.loads(line), sort_keys=True).encode()).digest()[:12]
