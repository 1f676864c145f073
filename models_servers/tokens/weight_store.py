"""Weights that were pushed to a model server: uploaded, checked, and remembered across a restart."""

import asyncio
import secrets
import shutil
import time
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, Field, TypeAdapter

from models_servers.tokens.engine import Broadcast, TakesWeights, Weights
from ng_core.jsontext import Json, dumps
from ng_core.modeling.weights import Shapes, check_shapes, check_weights
from ng_core.protocol.errors import MeshError, bad_request
from ng_core.protocol.wire import check
from ng_core.server.base import Call, Route

UploadId = Annotated[str, Field(pattern=r"^[a-zA-Z0-9]{1,64}$")]


class Push(BaseModel, extra="forbid", defer_build=True):
    """A folder that this server can read, an upload, or a broadcast."""

    version: Annotated[int, Field(ge=0, lt=2**63)]
    path: Annotated[str, Field(pattern=r"^[^\x00]{1,1000}$")] | None = None
    upload: UploadId | None = None
    broadcast: Broadcast | None = None


class Piece(BaseModel, defer_build=True):
    upload: UploadId
    file: Annotated[str, Field(pattern=r"^[a-zA-Z0-9][a-zA-Z0-9_.-]{0,100}\.(safetensors|json)$")]
    offset: Annotated[int, Field(ge=0)]


class WeightStore:
    def __init__(self, folder: Path, origin: Json) -> None:
        self._origin = origin
        self._folder, self._record = folder, folder / "weights.json"
        self._one_at_a_time = asyncio.Lock()
        self._paused_at = self._paused_for = 0.0
        self.current: Weights | None = None

    async def attach(self, engine: TakesWeights, shapes: Callable[[], Shapes], tied_embeddings: bool) -> None:
        self._engine, self._shapes, self._tied = engine, shapes, tied_embeddings
        if self._record.exists():
            self.current = TypeAdapter(Weights).validate_json(self._record.read_bytes())
            await engine.restore(self.current)

    def paused_seconds(self) -> float:
        """For how long in all calls have had to wait for weights."""
        return self._paused_for + (time.monotonic() - self._paused_at if self._paused_at else 0)

    def routes(self) -> list[Route]:
        return [
            Route("GET", "/weights", self._report, summary="The version that was last pushed", limited=False),
            Route("POST", "/weights", self._push, Push, summary="Switch to new weights", limited=False),
            Route("POST", "/weights/upload", self._receive, summary="Bytes of ?upload&file&offset", limited=False),
            Route("GET", "/weights/receivers", self._receivers, summary="Who would join a broadcast", limited=False),
            Route("POST", "/weights/release", self._release, summary="Free memory until the next push", limited=False),
        ]

    async def _report(self, call: Call) -> Json:
        version = self.current.version if self.current else 0
        return {"version": version, "missing": bool(self._engine.missing), **self._origin}

    async def _receivers(self, call: Call) -> Json:
        return await self._engine.receivers()

    async def _release(self, call: Call) -> Json:
        self._paused_at = self._paused_at or time.monotonic()
        await asyncio.shield(self._engine.release())
        return {}

    async def _receive(self, call: Call) -> Json:
        piece = check(Piece, call.query)
        path = self._folder / f"upload_{piece.upload}" / piece.file

        def write() -> None:
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("ab") as file:
                if piece.offset > file.tell():
                    raise bad_request(f"{piece.file} has {file.tell()} bytes, so a piece can't start at {piece.offset}")
                file.truncate(piece.offset)
                file.write(call.body)

        await asyncio.to_thread(write)
        return {}

    async def _push(self, call: Call) -> Json:
        push = check(Push, call.json())
        if [push.path, push.upload, push.broadcast].count(None) != 2:
            raise bad_request("give one of 'path', 'upload' and 'broadcast'")
        folder = Path(push.path) if push.path else self._folder / f"upload_{push.upload}"
        # A pusher that hangs up must not leave the engine and the record apart.
        await asyncio.shield(self._switch(push.version, push.broadcast or folder.resolve()))
        return await self._report(call)

    def _checked(self, version: int, source: Path | Broadcast) -> Weights:
        label = f"{version}-{secrets.token_hex(6)}"
        try:
            if isinstance(source, Broadcast):
                check_shapes({n: shape for n, _, shape in source.tensors}, self._shapes(), self._tied, "the broadcast")
                return Weights(version, label, None, [])
            files = Weights.listing(source)
            check_weights(source, self._shapes(), self._tied)
            return Weights(version, label, str(source), files)
        except (ValueError, OSError) as error:
            kind = "weights_not_found" if isinstance(source, Path) and not source.is_dir() else "bad_weights"
            raise MeshError(kind, f"{error}. The old weights go on serving", status=400) from None

    async def _switch(self, version: int, source: Path | Broadcast) -> None:
        async with self._one_at_a_time:
            weights = await asyncio.to_thread(self._checked, version, source)
            self._folder.mkdir(parents=True, exist_ok=True)
            draft = self._record.with_suffix(".draft")
            draft.write_bytes(dumps(asdict(weights)))
            self._paused_at, engine = self._paused_at or time.monotonic(), self._engine
            try:
                await (engine.load(weights) if isinstance(source, Path) else engine.receive(weights, source))
            finally:
                self._paused_for, self._paused_at = self.paused_seconds(), 0
            self.current = weights
            draft.replace(self._record)
            for old in self._folder.glob("upload_*"):
                if old.resolve() != source:
                    await asyncio.to_thread(shutil.rmtree, old, ignore_errors=True)
