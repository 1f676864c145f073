"""Named tensors to a folder that engines load, holding one file's worth of them at a time."""

import contextlib
import shutil
from collections.abc import Iterator
from pathlib import Path

import safetensors.torch
import torch
from safetensors import SafetensorError

from ng_core.jsontext import Json, dumps
from ng_core.modeling.shared_tensors import NamedTensors
from trainer_server.distributed import sharding

_MOST_FILE_BYTES = 4 * 10**9
_FEWEST_FILE_BYTES = 16 * 2**20
_METADATA = {"format": "pt"}


def write_weights(folder: Path, tensors: NamedTensors, config: Json, is_adapter: bool) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    config_file = folder / ("adapter_config.json" if is_adapter else "config.json")
    config_file.write_bytes(dumps(config))
    if is_adapter:
        safetensors.torch.save_file(
            {name: _own_copy(tensor) for name, tensor in tensors}, folder / "adapter_model.safetensors", _METADATA
        )
    else:
        write_tensors(folder, tensors)
    for file in folder.glob("*.safetensors"):
        # safetensors makes its files private, whatever the umask, and the sampler may run as another user.
        shutil.copymode(config_file, file)


def write_tensors(folder: Path, tensors: NamedTensors) -> None:
    """Write a model's safetensors files, with an index if there are several."""
    file_of: dict[str, str] = {}
    held: dict[str, torch.Tensor] = {}
    held_bytes = 0
    written_bytes = 0

    def write(file: str) -> None:
        safetensors.torch.save_file(held, folder / file, _METADATA)
        file_of.update(dict.fromkeys(held, file))
        held.clear()

    for name, tensor in tensors:
        if held and held_bytes + tensor.nbytes > _file_bytes(written_bytes):
            write(f"model-{len(file_of):06}.safetensors")
            written_bytes += held_bytes
            held_bytes = 0
        held[name] = _own_copy(tensor)
        held_bytes += tensor.nbytes
    if not file_of:
        write("model.safetensors")
        return
    write(f"model-{len(file_of):06}.safetensors")
    index = {"metadata": {"total_size": written_bytes + held_bytes}, "weight_map": file_of}
    (folder / "model.safetensors.index.json").write_bytes(dumps(index))


@contextlib.contextmanager
def writing_to(folder: Path) -> Iterator[None]:
    """Raise `OSError` for a failed write, as on a full disk, also where a library has an error of its own for it."""
    try:
        yield
    except Exception as error:
        # The tokenizers library raises the bare base class.
        if isinstance(error, SafetensorError) or type(error) is Exception:
            raise OSError(f"can't write to {folder}: {error}") from error
        raise


def _file_bytes(written_bytes: int) -> int:
    """A rank's files grow with what it has written, so it holds a small share of a model of any size."""
    if sharding.count() == 1:
        return _MOST_FILE_BYTES
    return min(max(written_bytes // 4, _FEWEST_FILE_BYTES), _MOST_FILE_BYTES)


def _own_copy(tensor: torch.Tensor) -> torch.Tensor:
    """safetensors refuses tensors that share memory."""
    return tensor.to("cpu", copy=True).contiguous()
