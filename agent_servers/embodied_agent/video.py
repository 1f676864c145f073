"""The film of a rollout's first environment."""

import asyncio
import contextlib
import secrets
from pathlib import Path
from typing import Any

from ng_core.protocol.arrays import Array
from ng_core.protocol.error_types import ErrorType
from ng_core.protocol.errors import MeshError


class Video:
    """An MP4 file in `folder`, or nothing without one. A rollout that fails leaves none."""

    def __init__(self, folder: Path | None, fps: int) -> None:
        self.path = folder and folder.expanduser().resolve() / f"{secrets.token_hex(8)}.mp4"
        self._fps = fps
        self._writer: Any = None

    async def add(self, frames: "Array | None") -> None:
        if self.path and frames is not None and len(frames):
            try:
                await asyncio.to_thread(self._write, self.path, frames)
            except OSError as error:
                raise MeshError(ErrorType.BAD_CONFIG, f"video_dir: can't write {self.path}: {error}") from None

    def __enter__(self) -> "Video":
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        if self.path and self._writer:
            # A rollout that is cancelled may still be writing. The encoder then ends when the writer is collected.
            with contextlib.suppress(ValueError):
                self._writer.close()
            if failure:
                self.path.unlink(missing_ok=True)

    def _write(self, path: Path, frames: Array) -> None:
        import imageio_ffmpeg

        if self._writer is None:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch()
            size = frames.shape[2:0:-1]
            self._writer = imageio_ffmpeg.write_frames(path, size, fps=self._fps, macro_block_size=2)
            self._writer.send(None)
        self._writer.send(frames.tobytes())
