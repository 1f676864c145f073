"""Weights that were pushed to a model server: uploaded, checked, and remembered across a restart."""

import asyncio
import secrets
import shutil
import time
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

from fastapi import Query
from pydantic import BaseModel, Field, TypeAdapter

from models_servers.tokens.engine import TakesWeights, Weights
from ng_core.atomic import atomic_write
from ng_core.modeling.lora import check_adapter
from ng_core.modeling.weight_files import check_finite, shapes_in
from ng_core.modeling.weights import Shapes, check_shapes
from ng_core.protocol.body import Done
from ng_core.protocol.error_types import ErrorType
from ng_core.protocol.errors import MeshError, bad_request
from ng_core.protocol.weights import Broadcast, Push, Receivers, SharedTensors, UploadId, WeightsOrigin, WeightsReport
from ng_core.server.call import Call
from ng_core.server.routes import BINARY_BODY, Route

# A string is a reference to weights at Tinker.
WeightsPlace = Path | Broadcast | SharedTensors | str


class Piece(BaseModel, defer_build=True):
    upload: UploadId
    file: Annotated[str, Field(pattern=r"^[a-zA-Z0-9][a-zA-Z0-9_.-]{0,100}\.(safetensors|json)$")]
    offset: Annotated[int, Field(ge=0)]


class WeightStore:
    def __init__(self, folder: Path, origin: WeightsOrigin) -> None:
        self.origin = origin
        self._folder = folder
        self._record = folder / "weights.json"
        self._one_at_a_time = asyncio.Lock()
        self._paused_at = self._paused_for = 0.0
        self.current: Weights | None = None

    async def attach(self, engine: TakesWeights, layouts: list[Callable[[], Shapes]], tied_embeddings: bool) -> None:
        """Pushed weights must fit one of the `layouts`. If they fit none, they are told how the first differs."""
        self._engine = engine
        self._layouts = layouts
        self._tied = tied_embeddings
        if self._record.exists():
            self.current = TypeAdapter(Weights).validate_json(self._record.read_bytes())
            await engine.restore(self.current)

    def paused_seconds(self) -> float:
        """For how long in all calls have had to wait for weights."""
        return self._paused_for + (time.monotonic() - self._paused_at if self._paused_at else 0)

    def routes(self) -> list[Route]:
        return [
            Route("GET", "/weights", self.describe_weights, limited=False),
            Route("POST", "/weights", self.push_weights, limited=False),
            Route("POST", "/weights/upload", self.upload_piece, limited=False, openapi_extra=BINARY_BODY),
            Route("GET", "/weights/receivers", self.list_receivers, limited=False),
            Route("POST", "/weights/release", self.release_memory, limited=False),
        ]

    async def describe_weights(self) -> WeightsReport:
        """The version that was last pushed, and what the server started from."""
        return WeightsReport(
            version=self.current.version if self.current else 0,
            missing=bool(self._engine.missing),
            abilities=self._engine.abilities(),
            **dict(self.origin),
        )

    async def list_receivers(self) -> Receivers:
        """Who would join a broadcast."""
        return await self._engine.receivers()

    async def release_memory(self) -> Done:
        """Free the device's memory until the next push."""
        self._paused_at = self._paused_at or time.monotonic()
        await asyncio.shield(self._engine.sleep())
        return Done()

    async def upload_piece(self, piece: Annotated[Piece, Query()], call: Call) -> Done:
        """Write the body into a file of an upload, from `offset` on."""
        path = self._folder / f"upload_{piece.upload}" / piece.file

        def write() -> None:
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("ab") as file:
                if piece.offset > file.tell():
                    raise bad_request(f"{piece.file} has {file.tell()} bytes, so a piece can't start at {piece.offset}")
                file.truncate(piece.offset)
                file.write(call.data)

        await asyncio.to_thread(write)
        return Done()

    async def push_weights(self, push: Push) -> WeightsReport:
        """Switch to new weights."""
        if [push.path, push.upload, push.broadcast, push.memory, push.reference].count(None) != 4:
            raise bad_request("give one of 'path', 'upload', 'broadcast', 'memory' and 'reference'")
        if bool(push.reference) != bool(self._engine.abilities().tinker_model):
            raise bad_request("tinker_model takes weights only by 'reference', and no other engine does")
        if push.adapter and not self._engine.abilities().takes_adapters:
            raise bad_request("this engine takes no adapter; merge it into the weights")
        folder = Path(push.path) if push.path else self._folder / f"upload_{push.upload}"
        # A pusher that hangs up must not leave the engine and the record apart.
        await asyncio.shield(self._switch(push, push.broadcast or push.memory or push.reference or folder.resolve()))
        return await self.describe_weights()

    def _checked(self, push: Push, source: WeightsPlace) -> Weights:
        """Engines load what they find and keep the rest, or die, so this comes first."""
        label = f"{push.version}-{secrets.token_hex(6)}"
        if isinstance(source, str):
            return Weights(push.version, label, None, [], reference=source)
        try:
            if isinstance(source, Path):
                files = Weights.listing(source)
                self.check_shapes(push, shapes_in(source), str(source))
                check_finite(source)
                return Weights(push.version, label, str(source), files, push.adapter)
            # Only the engine knows the names of its module's tensors.
            if push.adapter or push.broadcast or self._engine.abilities().memory_names == "checkpoint":
                shapes = {name: shape for name, _, shape in source.tensors}
                self.check_shapes(push, shapes, "the broadcast" if push.broadcast else "the shared memory")
            return Weights(push.version, label, None, [], push.adapter)
        except (ValueError, OSError) as error:
            is_absent = isinstance(source, Path) and not source.is_dir()
            kind = ErrorType.WEIGHTS_NOT_FOUND if is_absent else ErrorType.BAD_WEIGHTS
            raise MeshError(kind, f"{error}. The old weights go on serving") from None

    def check_shapes(self, push: Push, found: Shapes, source: str) -> None:
        if push.adapter:
            check_adapter(found, push.adapter.rank, source)
            return
        misfits = []
        for layout in self._layouts:
            try:
                check_shapes(found, layout(), self._tied, source)
            except ValueError as error:
                misfits.append(error)
            else:
                return
        raise misfits[0]

    async def _switch(self, push: Push, source: WeightsPlace) -> None:
        async with self._one_at_a_time:
            weights = await asyncio.to_thread(self._checked, push, source)
            self._folder.mkdir(parents=True, exist_ok=True)
            # A full disk must show before the engine has changed, and the record may change only after it.
            with atomic_write(self._record) as record:
                record.write(TypeAdapter(Weights).dump_json(weights))
                record.flush()
                await self._load(weights, source)
                self.current = weights
            for old in self._folder.glob("upload_*"):
                if old.resolve() != source:
                    await asyncio.to_thread(shutil.rmtree, old, ignore_errors=True)

    async def _load(self, weights: Weights, source: WeightsPlace) -> None:
        self._paused_at = self._paused_at or time.monotonic()
        try:
            if isinstance(source, Path | str):
                await self._engine.load(weights)
            elif isinstance(source, Broadcast):
                await self._engine.receive(weights, source)
            else:
                await self._engine.copy(weights, source)
        finally:
            self._paused_for = self.paused_seconds()
            self._paused_at = 0
