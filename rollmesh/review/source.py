"""The rollouts that a review reads: a training run's, or those of one file. It takes no lock that a trainer needs."""

import hashlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from ng_core.config.settings import Settings
from ng_core.jsontext import Json, dumps
from ng_core.protocol.errors import UsageError
from ng_core.run_outputs import RECORD
from rollmesh.results.names import EPISODES_FILE
from rollmesh.results.saved_rollouts import SavedRollouts

EPISODES = "episodes"
_SPLITS = {"step": "train", "validation": "validation"}


@dataclass(frozen=True)
class StepFile:
    """A collection's file has neither a step nor a split."""

    path: Path
    step: int | None = None
    split: str | None = None

    @classmethod
    def at(cls, path: Path) -> Self:
        match = EPISODES_FILE.fullmatch(path.name)
        if not match or path.with_name(path.stem + RECORD).exists():
            return cls(path)
        return cls(path, int(match[2]), _SPLITS[match[1]])

    def rollouts(self, settings: Settings) -> Iterator[tuple[str, Json]]:
        """Yield each rollout without its tokens, after a key that changes if the file is written anew."""
        # A trainer that resumes deletes the files from after its checkpoint.
        if self.step is not None and not self.path.exists():
            return
        with SavedRollouts(self.path, settings) as saved:
            for line, _, record in saved:
                if self.split == "train":
                    record.pop("episode", None)
                key = hashlib.blake2b(dumps([self.step, self.split, line, record]), digest_size=12).hexdigest()
                yield key, record


@dataclass(frozen=True)
class Source:
    path: Path
    files: list[StepFile]

    @classmethod
    def at(cls, path: Path) -> Self:
        path = Path(os.path.abspath(path))
        if not path.exists():
            raise UsageError(f"{path}: no such file or folder")
        if not path.is_dir():
            return cls(path, [StepFile.at(path)])
        if path.name == EPISODES and not (path / EPISODES).is_dir():
            path = path.parent
        found = map(StepFile.at, (path / EPISODES).glob("*.jsonl"))
        files = sorted((file for file in found if file.split), key=lambda file: (file.step, file.split))
        if not files:
            fix = "Name a rollouts file, or the folder of a training run whose save_episodes is above 0"
            raise UsageError(f"{path} has no saved rollouts in {EPISODES}/. {fix}")
        return cls(path, files)

    @property
    def run_folder(self) -> Path | None:
        """It is None for a collection, and for a file that has been taken out of its run."""
        first = self.files[0]
        is_in_run = first.split is not None and first.path.parent.name == EPISODES
        return first.path.parent.parent if is_in_run else None


def is_from_training(path: Path) -> bool:
    return path.is_dir() or StepFile.at(path).split is not None
