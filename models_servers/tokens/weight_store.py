"""Weights that were pushed to a model server: uploaded, checked, and remembered across a restart."""

import asyncio
import secrets
import shutil
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, Field, TypeAdapter

from models_servers.tokens.engine import Engine, Weights
from ng_core.errors import MeshError, bad_request
from ng_core.jsontext import Json, dumps
from ng_core.server.base import Call, Route
from ng_core.wire import check

UploadId = Annotated[str, Field(pattern=r"^[a-zA-Z0-9]{1,64}$")]


class Push(BaseModel, extra="forbid", defer_build=True):
    """Either a folder that this server can read, or an upload."""

    version: Annotated[int, Field(ge=0, lt=2**63)]
    path: Annotated[str, Field(pattern=r"^[^\x00]{1,1000}$")] | None = None
    upload: UploadId | None = None


class Piece(BaseModel, defer_build=True):
    upload: UploadId
    file: Annotated[str, Field(pattern=r"^[a-zA-Z0-9][a-zA-Z0-9_.-]{0,100}\.(safetensors|json)$")]
    offset: Annotated[int, Field(ge=0)]


class WeightStore:
    def __init__(self, folder: Path, origin: Json) -> None:
        self._origin = origin
        self._folder, self._record = folder, folder / "weights.json"
        self._one_at_a_time = asyncio.Lock()
        self.current: Weights | None = None

    async def attach(self, engine: Engine, check_folder: Callable[[Path], None]) -> None:
        self._engine, self._check_folder = engine, check_folder
        if self._record.exists():
            self.current = TypeAdapter(Weights).validate_json(self._record.read_bytes())
            await engine.restore(self.current)

    def routes(self) -> list[Route]:
        return [
            Route("GET", "/weights", self._report, summary="The version that was last pushed", limited=False),
            Route("POST", "/weights", self._push, Push, summary="Switch to new weights", limited=False),
            Route("POST", "/weights/upload", self._receive, summary="Bytes of ?upload&file&offset", limited=False),
        ]

    async def _report(self, call: Call) -> Json:
        return {"version": self.current.version if self.current else 0, **self._origin}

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
        if (push.path is None) == (push.upload is None):
            raise bad_request("give either 'path' or 'upload'")
        folder = Path(push.path) if push.path else self._folder / f"upload_{push.upload}"
        # A pusher that hangs up must not leave the engine and the record apart.
        await asyncio.shield(self._switch(push.version, folder.resolve()))
        return await self._report(call)

    async def _switch(self, version: int, folder: Path) -> None:
        async with self._one_at_a_time:
            try:
                files = Weights.listing(folder)
                await asyncio.to_thread(self._check_folder, folder)
            except (ValueError, OSError) as error:
                kind = "bad_weights" if folder.is_dir() else "weights_not_found"
                raise MeshError(kind, f"{error}. The old weights go on serving", status=400) from None
            weights = Weights(version, f"{version}-{secrets.token_hex(6)}", str(folder), files)
            self._folder.mkdir(parents=True, exist_ok=True)
            draft = self._record.with_suffix(".draft")
            draft.write_bytes(dumps(asdict(weights)))
            await self._engine.load(weights)
            self.current = weights
            draft.replace(self._record)
            for old in self._folder.glob("upload_*"):
                if old.resolve() != folder:
                    await asyncio.to_thread(shutil.rmtree, old, ignore_errors=True)
