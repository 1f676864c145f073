"""Whether the weights that a run does not train are still those that it began with."""

import hashlib
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import torch
import xxhash

from ng_core.jsontext import Json
from ng_core.protocol.errors import UsageError


class BaseDigests(NamedTuple):
    """Of the frozen weights that LoRA or KL depend on, under a checkpoint's keys. Precision does not change them."""

    # Of each tensor's first numbers, which is all that a checkpoint of format 1 has.
    base_digest: str | None = None
    whole_base_digest: str | None = None

    @classmethod
    def of(cls, parameters: Iterable[torch.Tensor]) -> "BaseDigests":
        sampled = hashlib.sha256()
        whole = xxhash.xxh3_128()
        for value in parameters:
            numbers = value.detach().flatten().bfloat16().cpu()
            sampled.update(numbers[:4096].float().numpy().data)
            whole.update(numbers.view(torch.uint8).numpy().data)
        return cls(sampled.hexdigest(), whole.hexdigest())

    def require_same(self, state: Json, model_name: str, checkpoint: Path) -> None:
        # A branch may turn the KL term on or off, and then only one side has digests.
        if any(digest and state.get(key) not in (None, digest) for key, digest in self._asdict().items()):
            raise UsageError(f"the weights of {model_name} have changed, so {checkpoint} can't be resumed on them")
