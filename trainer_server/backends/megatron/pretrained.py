"""A Hugging Face model as Megatron needs it: its structure, and any part of any tensor straight from its files."""

from functools import cached_property

import torch

from ng_core.modeling.language_model import checkpoint_layout, config_of, distinct_state, empty_language_model, loading
from ng_core.modeling.source import ModelSource
from ng_core.modeling.stored_tensors import StoredTensors, stored_tensors
from ng_core.modeling.weights import check_shapes
from trainer_server.backends.common.models import stored_config
from trainer_server.backends.megatron.architecture import Architecture
from trainer_server.backends.megatron.conversion import Index

EMBEDDINGS = "model.embed_tokens.weight"
_HEAD = "lm_head.weight"
_ROWS_AT_ONCE = 4096
_FUSED_EXPERTS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}


class Pretrained:
    def __init__(self, source: ModelSource) -> None:
        self._source = source
        with loading(source):
            self.architecture = Architecture.of(config_of(source), source.model_name)
        self.stored_config = stored_config(source)
        # It has no weights.
        self.module = empty_language_model(source, "float32")
        self.shapes = {name: list(tensor.shape) for name, tensor in distinct_state(self.module).items()}

    def dtype_of(self, name: str) -> torch.dtype:
        return self.read(name, (slice(1),)).dtype

    def read(self, name: str, index: Index) -> torch.Tensor:
        """A `Reader`."""
        if name in self._stored:
            return self._stored[name][index]
        # The module has all experts in one tensor, and most files have them one by one.
        owner, _, leaf = name.rpartition(".")
        experts = [
            torch.cat([self._stored[f"{owner}.{expert}.{matrix}.weight"][...] for matrix in _FUSED_EXPERTS[leaf]])
            for expert in range(self.architecture.experts)[index[0]]
        ]
        return torch.stack(experts)[(slice(None), *index[1:])]

    @cached_property
    def _stored(self) -> StoredTensors:
        stored = stored_tensors(self._source)
        found = {name: list(tensor.shape) for name, tensor in stored.items() if not name.endswith(".inv_freq")}
        is_fused = any(name.endswith("gate_up_proj") for name in found)
        expected = self.shapes if is_fused else checkpoint_layout(self.module)()
        with loading(self._source):
            check_shapes(found, expected, self.architecture.is_tied, "its files")
            if self.architecture.is_tied and _HEAD in stored and not _has_embeddings_as_head(stored):
                fix = "set tie_word_embeddings to false there"
                raise ValueError(f"its config.json ties {_HEAD} to the embeddings, but they differ; {fix}")
        return stored


def _has_embeddings_as_head(stored: StoredTensors) -> bool:
    """transformers unties a head that differs, so the sampler would have another model."""
    head, embeddings = stored[_HEAD], stored[EMBEDDINGS]
    blocks = (slice(start, start + _ROWS_AT_ONCE) for start in range(0, head.shape[0], _ROWS_AT_ONCE))
    return head.shape == embeddings.shape and all(head[rows].equal(embeddings[rows]) for rows in blocks)
