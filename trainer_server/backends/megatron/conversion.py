"""Where each part of a Megatron tensor lies among those of a transformers module. No I/O, and no Megatron."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch

from trainer_server.backends.megatron.architecture import Architecture

Index = tuple[slice, ...]
# Takes the name of a transformers module's tensor, and gives that part of it.
Reader = Callable[[str, Index], torch.Tensor]

EMBEDDING = "embedding.word_embeddings.weight"
HEAD = "output_layer.weight"
FC1 = "mlp.linear_fc1.weight"
FC2 = "mlp.linear_fc2.weight"
_QKV = "self_attention.linear_qkv."
_PROJECTION = "self_attention.linear_proj.weight"
# Every tensor-parallel rank has all of these.
_REPLICATED = {
    "decoder.final_layernorm.weight": "model.norm.weight",
    "input_layernorm.weight": "input_layernorm.weight",
    "pre_mlp_layernorm.weight": "post_attention_layernorm.weight",
    "self_attention.q_layernorm.weight": "self_attn.q_norm.weight",
    "self_attention.k_layernorm.weight": "self_attn.k_norm.weight",
    "mlp.router.weight": "mlp.gate.weight",
}
_ALL = slice(None)


class Piece(NamedTuple):
    name: str
    place: Index
    # Of the Megatron tensor. It has the same elements in the same order, though not always the same shape.
    view: torch.Tensor


@dataclass(frozen=True)
class Weight:
    """A Megatron tensor, or a tensor-parallel part of one. Layers and experts count through the whole model."""

    # Within its layer, if it has one. An expert's is that of a plain MLP.
    name: str
    layer: int | None = None
    expert: int | None = None
    part: int = 0
    parts: int = 1

    @property
    def is_replicated(self) -> bool:
        return self.name in _REPLICATED

    def pieces(self, tensor: torch.Tensor, model: Architecture) -> list[Piece]:
        """Rows that only pad the vocabulary are in no piece."""
        prefix = "" if self.layer is None else f"model.layers.{self.layer}."
        return [Piece(prefix + name, index, view) for name, index, view in self._pieces(tensor, model)]

    def fill(self, tensor: torch.Tensor, read: Reader, model: Architecture) -> torch.Tensor:
        tensor.zero_()
        for name, index, view in self.pieces(tensor, model):
            view.copy_(read(name, index).reshape(view.shape))
        return tensor

    def _pieces(self, tensor: torch.Tensor, model: Architecture) -> list[Piece]:
        if self.is_replicated:
            return [Piece(_REPLICATED[self.name], (_ALL,), tensor)]
        if self.name in (EMBEDDING, HEAD):
            name = "model.embed_tokens.weight" if self.name == EMBEDDING or model.is_tied else "lm_head.weight"
            start = self.part * len(tensor)
            real = tensor[: max(0, model.vocabulary_size - start)]
            return [Piece(name, (slice(start, start + len(real)),), real)] if len(real) else []
        if self.name.startswith(_QKV):
            return self._attention_pieces(tensor, model)
        if self.name == _PROJECTION:
            return [Piece("self_attn.o_proj.weight", (_ALL, self._own(model.heads * model.head_size)), tensor)]
        return self._mlp_pieces(tensor, model)

    def _attention_pieces(self, tensor: torch.Tensor, model: Architecture) -> list[Piece]:
        """For each key-value head it holds the queries that use it, then the key, then the value."""
        queries = model.heads // model.kv_heads
        grouped = tensor.unflatten(0, (-1, queries + 2, model.head_size))
        views = {"q": grouped[:, :queries], "k": grouped[:, queries], "v": grouped[:, queries + 1]}
        heads = {"q": model.heads, "k": model.kv_heads, "v": model.kv_heads}
        kind = self.name.removeprefix(_QKV)
        return [
            Piece(f"self_attn.{letter}_proj.{kind}", (self._own(heads[letter] * model.head_size),), view)
            for letter, view in views.items()
        ]

    def _mlp_pieces(self, tensor: torch.Tensor, model: Architecture) -> list[Piece]:
        """The first matrix holds this part of the gate, and then this part of the other one."""
        own = self._own(model.mlp_size)
        expert = None if self.expert is None else slice(self.expert, self.expert + 1)
        if self.name == FC2:
            if expert:
                return [Piece("mlp.experts.down_proj", (expert, _ALL, own), tensor)]
            return [Piece("mlp.down_proj.weight", (_ALL, own), tensor)]
        assert self.name == FC1, self.name
        gate, up = tensor.chunk(2)
        if expert:
            after_gate = slice(model.mlp_size + own.start, model.mlp_size + own.stop)
            fused = "mlp.experts.gate_up_proj"
            return [Piece(fused, (expert, own), gate), Piece(fused, (expert, after_gate), up)]
        return [Piece("mlp.gate_proj.weight", (own,), gate), Piece("mlp.up_proj.weight", (own,), up)]

    def _own(self, size: int) -> slice:
        each = size // self.parts
        return slice(self.part * each, (self.part + 1) * each)


def whole_weights(model: Architecture) -> Iterator[tuple[Weight, tuple[int, ...]]]:
    """Yield each of the model's tensors with its shape, as one rank alone would hold them."""
    hidden = model.hidden_size
    qkv = (model.heads + 2 * model.kv_heads) * model.head_size
    in_layer: dict[str, tuple[int, ...]] = {
        "input_layernorm.weight": (hidden,),
        f"{_QKV}weight": (qkv, hidden),
        _PROJECTION: (hidden, model.heads * model.head_size),
        "pre_mlp_layernorm.weight": (hidden,),
    }
    if model.has_qkv_bias:
        in_layer[f"{_QKV}bias"] = (qkv,)
    if model.has_qk_norms:
        in_layer |= {f"self_attention.{letter}_layernorm.weight": (model.head_size,) for letter in "qk"}
    if model.experts:
        in_layer["mlp.router.weight"] = (model.experts, hidden)

    yield Weight(EMBEDDING), (model.vocabulary_size, hidden)
    for layer in range(model.layers):
        yield from ((Weight(name, layer), shape) for name, shape in in_layer.items())
        for expert in range(model.experts) or [None]:
            yield Weight(FC1, layer, expert), (2 * model.mlp_size, hidden)
            yield Weight(FC2, layer, expert), (hidden, model.mlp_size)
    yield Weight("decoder.final_layernorm.weight"), (hidden,)
    if not model.is_tied:
        yield Weight(HEAD), (model.vocabulary_size, hidden)


def place(pieces: list[Piece], name: str, whole: torch.Tensor) -> None:
    """Copy those that belong to the module's tensor of this name into it."""
    for piece in pieces:
        if piece.name == name:
            whole[piece.place] = piece.view.reshape(whole[piece.place].shape)
