"""The file that stands for weights which Tinker keeps, in a checkpoint's folder or in `final/`."""

from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, Field, ValidationError

from ng_core.protocol.errors import UsageError, describe_invalid

RECORD = "tinker.json"


class AdapterShape(BaseModel, frozen=True, defer_build=True):
    base_model: str
    rank: int
    train_attn: bool
    train_mlp: bool


class SavedWeights(BaseModel, frozen=True, defer_build=True):
    base_url: str
    adapter: AdapterShape
    # These are `tinker://` paths. The state has the optimizer too, and can't be sampled from.
    sampler_weights: str
    state: str | None = None
    # What the service knows them by when they are deleted. Not every service's paths can be taken apart.
    training_run: str
    name: Annotated[str, Field(pattern=r"^[\w-]+$")]
    # Only the run in this folder deletes them, so that a copy of a run never costs the original its checkpoints.
    owner: str | None = None

    @classmethod
    def read(cls, file: Path) -> "SavedWeights":
        try:
            return cls.model_validate_json(file.read_bytes())
        except ValidationError as error:
            raise UsageError(f"{file} is damaged: {describe_invalid(error)}") from None

    def to_bytes(self) -> bytes:
        return self.model_dump_json(indent=2, exclude_none=True).encode()
