"""Hugging Face's files to a Megatron checkpoint and back, without a GPU and without holding the model."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import asdict
from functools import cache, partial
from pathlib import Path

import torch

from ng_core.jsontext import Json
from ng_core.modeling.language_model import describe
from ng_core.modeling.shared_tensors import NamedTensors
from ng_core.modeling.source import ModelSource
from ng_core.protocol.errors import UsageError
from trainer_server.backends.common.models import save_model, save_settings, write_config
from trainer_server.backends.megatron import torch_dist
from trainer_server.backends.megatron.architecture import Architecture
from trainer_server.backends.megatron.conversion import EMBEDDING, HEAD, Weight, place, whole_weights
from trainer_server.backends.megatron.pretrained import EMBEDDINGS, Pretrained
from trainer_server.backends.megatron.torch_dist import Chunk

# Megatron-LM's names for the file that says which checkpoint to load, and for one that is not from a step.
LATEST = "latest_checkpointed_iteration.txt"
_RELEASE = "release"
# Transformer Engine keeps these norms inside the matrix that follows, and checkpoints have that name.
_FUSED_NORMS = {
    "input_layernorm.weight": "self_attention.linear_qkv.layer_norm_weight",
    "pre_mlp_layernorm.weight": "mlp.linear_fc1.layer_norm_weight",
}
# What else a checkpoint of a run may hold.
_NOT_WEIGHTS = ("optimizer.", "chained_", "rng_state", "rerun_state")


def checkpoint_in(folder: Path) -> Path | None:
    """Return the folder itself, or the one in it that Megatron-LM would load. None if it is no Megatron checkpoint."""
    if (folder / LATEST).is_file():
        latest = (folder / LATEST).read_text("utf-8-sig", "replace").strip()
        if latest != _RELEASE and not (latest.isascii() and latest.isdigit()):
            raise UsageError(f"{folder / LATEST} must hold `{_RELEASE}` or the number of an iteration")
        folder /= latest if latest == _RELEASE else f"iter_{latest.zfill(7)}"
    elif not ((folder / torch_dist.METADATA).exists() or any(folder.glob("mp_rank_*"))):
        return None
    if any(folder.glob("mp_rank_*")):
        raise UsageError(f"{folder} is in Megatron's older format; have Megatron save it with --ckpt-format torch_dist")
    return folder


def to_megatron(source: ModelSource, folder: Path) -> None:
    """The config and the tokenizer go along, for the way back."""
    pretrained = Pretrained(source)
    model = pretrained.architecture

    def make(weight: Weight, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        return weight.fill(torch.empty(shape, dtype=dtype), pretrained.read, model)

    chunks: torch_dist.Makers = {}
    # One key holds many of the files' tensors, so its type must hold them all.
    dtypes: dict[str, torch.dtype] = {}
    dtype_of = cache(pretrained.dtype_of)
    empty = ["output_layer._extra_state/shard_0_1"]
    for weight, shape in whole_weights(model):
        stacked = list(_chunks(weight, shape, model, is_stacked=True))
        # Before experts, Transformer Engine has the norm apart and Megatron's own layers do not.
        for chunk in stacked if model.experts else stacked[:1]:
            chunks[chunk] = partial(make, weight, shape)
            for dtype in map(dtype_of, _names_in(weight, shape, model)):
                dtypes[chunk.key] = torch.promote_types(dtypes.get(chunk.key, dtype), dtype)
        if "linear_" in weight.name and weight.name.endswith(".weight"):
            place_of = "_".join(".".join(map(str, sizes)) for sizes in (stacked[0].position, stacked[0].among))
            empty.append(f"{stacked[0].key.removesuffix('weight')}_extra_state/shard_{place_of}")
    save_settings(pretrained.module, pretrained.stored_config, dtype_of(EMBEDDINGS), folder)
    _copy_config(pretrained.stored_config, dtype_of(EMBEDDINGS), folder)
    describe(source).tokenizer.save_pretrained(folder)
    torch_dist.write(folder / _RELEASE, chunks, empty, dtypes)
    (folder / LATEST).write_text(_RELEASE)


def to_hugging_face(checkpoint: Path, like: ModelSource, folder: Path) -> None:
    """Of `like`, only the config and the tokenizer are read."""
    pretrained = Pretrained(like)
    tokenizer = describe(like).tokenizer
    try:
        reader = torch_dist.Reader(checkpoint)
        chunks = _chunks_in(reader, pretrained.architecture)
        dtype = reader.dtype_of(EMBEDDING)
        tensors = _module_tensors(reader, chunks, pretrained)
        save_model(pretrained.module, pretrained.stored_config, tensors, dtype, folder)
    except (ValueError, FileNotFoundError) as error:
        raise UsageError(f"can't convert {checkpoint} as a model like '{like.model_name}': {error}") from None
    _copy_config(pretrained.stored_config, dtype, folder)
    tokenizer.save_pretrained(folder)


def require_alike(own: ModelSource, like: ModelSource) -> None:
    """Another number of heads or of tokens may fit a checkpoint's shapes, and would scramble or cut its weights."""
    ours, theirs = (asdict(Pretrained(source).architecture) for source in (own, like))
    if name := next((name for name in ours if ours[name] != theirs[name]), None):
        raise UsageError(f"--like gives {name} {theirs[name]}, but the checkpoint's own config.json gives {ours[name]}")


def _copy_config(config: Json, dtype: torch.dtype, folder: Path) -> None:
    """A conversion changes nothing in it but the type of the weights."""
    types = {name: str(dtype).removeprefix("torch.") for name in ("dtype", "torch_dtype") if name in config}
    write_config(config | types, folder)


def _names_in(weight: Weight, shape: tuple[int, ...], model: Architecture) -> set[str]:
    """Those of the module's tensors of which it holds a part."""
    return {piece.name for piece in weight.pieces(torch.empty(shape, device="meta"), model)}


def _chunks(weight: Weight, shape: tuple[int, ...], model: Architecture, *, is_stacked: bool) -> Iterator[Chunk]:
    """Yield the places where a checkpoint may have it. Some have a key for each layer."""
    if weight.layer is None:
        yield Chunk(weight.name, (), (), shape)
        return
    prefix = "decoder.layers." if is_stacked else f"decoder.layers.{weight.layer}."
    position, among = ((weight.layer,), (model.layers,)) if is_stacked else ((), ())
    if weight.expert is not None:
        key = prefix + weight.name.replace("mlp.", "mlp.experts.experts.")
        yield Chunk(key, (*position, weight.expert), (*among, model.experts), shape)
        return
    for name in dict.fromkeys([_FUSED_NORMS.get(weight.name, weight.name), weight.name]):
        yield Chunk(prefix + name, position, among, shape)


def _chunks_in(reader: torch_dist.Reader, model: Architecture) -> dict[Weight, Chunk]:
    """Raise ValueError unless the checkpoint has this model's weights, and no others."""
    keys = reader.keys()
    unknown = {key for key in keys if not key.startswith(_NOT_WEIGHTS) and not key.endswith("_extra_state")}
    found = {}
    for weight, shape in whole_weights(model):
        places = [chunk for stacked in (True, False) for chunk in _chunks(weight, shape, model, is_stacked=stacked)]
        unknown -= {chunk.key for chunk in places}
        if not (chunk := next((chunk for chunk in places if chunk.key in keys), None)):
            raise ValueError(f"it has no {places[0].key}")
        size = reader.size_of(chunk.key)
        is_padded = weight.name in (EMBEDDING, HEAD) and size[1:] == shape[1:] and size[0] > shape[0]
        if size != chunk.among + shape and not is_padded:
            raise ValueError(f"its {chunk.key} is {list(size)}, but the config gives {list(chunk.among + shape)}")
        found[weight] = chunk
    if unknown:
        raise ValueError(f"that model has no place for its {min(unknown)}")
    return found


def _module_tensors(reader: torch_dist.Reader, chunks: dict[Weight, Chunk], pretrained: Pretrained) -> NamedTensors:
    model = pretrained.architecture
    holders: dict[str, list[Weight]] = defaultdict(list)
    for weight, chunk in chunks.items():
        for name in _names_in(weight, chunk.shape, model):
            holders[name].append(weight)
    for name, shape in pretrained.shapes.items():
        whole = torch.empty(shape, dtype=reader.dtype_of(chunks[holders[name][0]].key))
        for weight in holders[name]:
            place(weight.pieces(reader.read(chunks[weight]), model), name, whole)
        yield name, whole
