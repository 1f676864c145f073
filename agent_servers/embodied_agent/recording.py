"""What a rollout in a simulator leaves behind: its scores, its transitions and its video."""

import asyncio
import contextlib
import secrets
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy

from ng_core.jsontext import Json
from ng_core.protocol.arrays import Array, Arrays
from ng_core.protocol.episode import Episode, Trajectory, Transitions
from ng_core.protocol.error_types import ErrorType
from ng_core.protocol.errors import MeshError

_OUTCOME = ("reward", "steps", "terminated", "truncated", "success")


class Recording:
    """A step is kept as it came, a row for each running environment, and is sorted by environment only at the end."""

    def __init__(self, num_envs: int, limit: int | None, for_training: bool) -> None:
        self.limit = limit
        self._for_training = for_training
        self.instruction = ""
        self._running = numpy.arange(num_envs)
        self.num_envs = num_envs
        self._steps: list[Arrays] = []
        self._versions: set[int] = set()

    def wants_actions(self, values: Array) -> int:
        """How many environments go on. `values` are those of the latest observations."""
        count = len(self._running)
        if self._steps:
            last = self._steps[-1]
            last["final_value"][last["truncated"]] = values[count:]
            if len(self._steps) == self.limit:
                cut = ~(last["terminated"] | last["truncated"])
                last["final_value"][cut] = values[:count][cut]
                last["truncated"][cut] = True
                return 0
        return count

    def add(self, seen: Arrays, chosen: Arrays, result: Arrays) -> None:
        count = len(self._running)
        self._versions.add(int(chosen.pop("version")[0]))
        step = {name: array[:count] for name, array in (seen | chosen).items()} if self._for_training else {}
        step |= {name: result[name] for name in _OUTCOME}
        self._steps.append(step | {"env": self._running, "final_value": numpy.zeros(count, numpy.float32)})
        if self.limit is None:
            self._running = self._running[~(result["terminated"] | result["truncated"])]

    def summary(self) -> Json:
        """Of each environment's first episode. Later ones would count short episodes more often than long ones."""
        episodes = list(map(_first_episode, self._by_env(_OUTCOME)))
        returns = [float(episode["reward"].sum()) for episode in episodes]
        metrics = {"episode_steps": fmean(int(episode["steps"].sum()) for episode in episodes)}
        if max(successes := [int(episode["success"][-1]) for episode in episodes]) >= 0:
            metrics["success_rate"] = fmean(success == 1 for success in successes)
        termination = "completed" if all(episode["terminated"][-1] for episode in episodes) else "max_steps"
        scores = {"reward": fmean(returns), "returns": returns, "metrics": metrics}
        return {"response": {"output": []}, "termination": termination, **scores}

    def episode(self) -> Episode:
        """Each environment has a role of its own, so that a group holds trajectories that began alike."""
        trajectories = [
            Trajectory(
                role=f"env_{index}",
                reward=float(_first_episode(arrays)["reward"].sum()),
                payload=Transitions.of(arrays, self.instruction, sorted(self._versions)),
            )
            for index, arrays in enumerate(self._by_env(tuple(self._steps[0].keys() - {"env"})))
        ]
        return Episode(trajectories=trajectories)

    def _by_env(self, names: tuple[str, ...]) -> Iterator[Arrays]:
        table = {name: numpy.concatenate([step[name] for step in self._steps]) for name in (*names, "env")}
        for index in range(self.num_envs):
            rows = numpy.flatnonzero(table["env"] == index)
            yield {name: table[name][rows] for name in names}


def _first_episode(arrays: Arrays) -> Arrays:
    length = (arrays["terminated"] | arrays["truncated"]).argmax() + 1
    return {name: array[:length] for name, array in arrays.items()}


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
