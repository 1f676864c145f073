"""What a run's folder knows of weights that Tinker keeps. It calls no service."""

import contextlib
from pathlib import Path

from ng_core.atomic import atomic_write
from ng_core.interop.tinker.saved import RECORD, SavedWeights
from ng_core.protocol.errors import UsageError


def require_backend_of(checkpoint: Path, backend: str) -> None:
    is_remote = (checkpoint / RECORD).exists()
    if is_remote and backend != "tinker":
        problem = f"{checkpoint} only refers to weights that Tinker keeps, so `backend: {backend}` can't go on from it"
        raise UsageError(f"{problem}. Write `backend: tinker`, or begin a new run")
    if not is_remote and backend == "tinker":
        problem = f"{checkpoint} was not trained on Tinker, which takes no weights or optimizer from elsewhere"
        raise UsageError(f"{problem}. Go on with the back end that wrote it, or begin a new run")


class Disposable:
    """Weights that no checkpoint stands for. Each has a file until it is deleted, so that a kill forgets none."""

    def __init__(self, run_folder: Path) -> None:
        self.owner = str(run_folder.resolve())
        self._folder = run_folder / ".rollmesh_disposable"

    def add(self, saved: SavedWeights) -> None:
        if saved.owner == self.owner:
            self._folder.mkdir(parents=True, exist_ok=True)
            with atomic_write(self._file_of(saved)) as file:
                file.write(saved.to_bytes())

    def add_those_of(self, discarded: Path) -> None:
        """Call this for a checkpoint that the run itself deletes. One that a user has moved away must still work."""
        if (discarded / RECORD).exists():
            self.add(SavedWeights.read(discarded / RECORD))

    def entries(self) -> list[SavedWeights]:
        found = []
        for file in self._folder.glob("*.json"):
            with contextlib.suppress(UsageError):  # As after a power cut. It must not stop the run.
                found.append(SavedWeights.read(file))
        return [saved for saved in found if saved.owner == self.owner]

    def remove(self, saved: SavedWeights) -> None:
        self._file_of(saved).unlink(missing_ok=True)

    def _file_of(self, saved: SavedWeights) -> Path:
        return self._folder / f"{saved.name}.json"
