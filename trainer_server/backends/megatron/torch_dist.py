"""Megatron's own checkpoint format, `torch_dist`, written and read one piece at a time by a single process.

It is torch's distributed checkpoint. Each key has one tensor for all layers, and for all experts, along its first axes.
"""

import io
import pickle
import warnings
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.distributed.checkpoint import metadata as dcp
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner, DefaultSavePlanner
from torch.distributed.checkpoint.filesystem import FileSystemReader, FileSystemWriter
from torch.distributed.checkpoint.planner import LoadPlan, SavePlan, TensorWriteData, WriteItem, WriteItemType
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list
from torch.distributed.checkpoint.state_dict_saver import save

from ng_core.jsontext import dumps

METADATA = ".metadata"
_FORMAT = {"sharded_backend": "torch_dist", "sharded_backend_version": 1}
# What the index is made of. Megatron adds objects of its own, which we have no use for.
_INDEX_CLASSES = {
    ("torch", "Size"),
    ("torch.serialization", "_get_layout"),
    ("torch.distributed.checkpoint.filesystem", "_StorageInfo"),
}


@dataclass(frozen=True)
class Chunk:
    """A tensor that stands at `position` along the first axes of its key's, which have the sizes `among`."""

    key: str
    position: tuple[int, ...]
    among: tuple[int, ...]
    shape: tuple[int, ...]

    def storage(self) -> dcp.ChunkStorageMetadata:
        offsets = [*self.position, *[0] * len(self.shape)]
        return dcp.ChunkStorageMetadata(torch.Size(offsets), torch.Size([*[1] * len(self.position), *self.shape]))


# Each takes the type that its chunk is to have.
Makers = dict[Chunk, Callable[[torch.dtype], torch.Tensor]]


def write(folder: Path, chunks: Makers, empty: list[str], dtypes: dict[str, torch.dtype]) -> None:
    """`empty` has the keys of objects that Megatron expects, and that hold nothing. `dtypes` is by key."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*in a single process")
        # Copying ahead would need a GPU's streams.
        writer = FileSystemWriter(folder, per_thread_copy_ahead=0)
        save({}, storage_writer=writer, planner=_LazyPlanner(chunks, empty, dtypes), no_dist=True)
    torch.save({}, folder / "common.pt")
    (folder / "metadata.json").write_bytes(dumps(_FORMAT))


class _LazyPlanner(DefaultSavePlanner):
    def __init__(self, chunks: Makers, empty: list[str], dtypes: dict[str, torch.dtype]) -> None:
        super().__init__(flatten_state_dict=False)
        self._items = [WriteItem(dcp.MetadataIndex(key), WriteItemType.BYTE_IO) for key in empty]
        self._makers = {}
        for chunk, make in chunks.items():
            dtype = dtypes[chunk.key]
            data = TensorWriteData(chunk.storage(), dcp.TensorProperties(dtype), torch.Size(chunk.among + chunk.shape))
            index = dcp.MetadataIndex(chunk.key, data.chunk.offsets)
            self._items.append(WriteItem(index, WriteItemType.SHARD, tensor_data=data))
            self._makers[index] = partial(make, dtype)

    def create_local_plan(self) -> SavePlan:
        return SavePlan(self._items)

    def resolve_data(self, write_item: WriteItem) -> torch.Tensor | io.BytesIO:
        if write_item.tensor_data:
            return self._makers[write_item.index]().view(write_item.tensor_data.chunk.sizes)
        torch.save([None], nothing := io.BytesIO())
        return nothing


class Reader:
    def __init__(self, folder: Path) -> None:
        try:
            with (folder / METADATA).open("rb") as file:
                index = _IndexUnpickler(file).load()
            entries = index.state_dict_metadata.items()
            self._tensors = {key: entry for key, entry in entries if isinstance(entry, dcp.TensorStorageMetadata)}
            self._places = index.storage_data
            self._files = FileSystemReader(folder)
            self._files.set_up_storage_reader(index, is_coordinator=True)
        except Exception as error:  # A damaged pickle can raise anything.
            raise ValueError(f"its {METADATA} can't be read: {error}") from None

    def keys(self) -> set[str]:
        return set(self._tensors)

    def size_of(self, key: str) -> tuple[int, ...]:
        return tuple(self._tensors[key].size)

    def dtype_of(self, key: str) -> torch.dtype:
        return self._tensors[key].properties.dtype

    def read(self, chunk: Chunk) -> torch.Tensor:
        storage = chunk.storage()
        tensor = torch.empty(storage.sizes, dtype=self.dtype_of(chunk.key))
        items = create_read_items_for_chunk_list(chunk.key, self._tensors[chunk.key], [storage])
        if sum(item.lengths.numel() for item in items) != tensor.numel():
            raise ValueError(f"it has only a part of {chunk.key}")
        try:
            for item in items:
                self._check_sums(item.storage_index)
            self._files.read_data(LoadPlan(items), _IntoOneTensor(tensor)).wait()
        except (RuntimeError, EOFError, pickle.UnpicklingError, zipfile.BadZipFile):
            raise ValueError(f"the file with {chunk.key} is damaged or cut short") from None
        return tensor.view(chunk.shape)

    def _check_sums(self, index: dcp.MetadataIndex) -> None:
        """Each piece is a zip archive, whose checksums torch writes and never reads. A writer may leave them 0."""
        place = self._places[index]
        with Path(self._files.path, place.relative_path).open("rb") as file:
            file.seek(place.offset)
            archive = zipfile.ZipFile(io.BytesIO(file.read(place.length)))
        for member in archive.infolist():
            if member.CRC:
                archive.read(member)


class _IntoOneTensor(DefaultLoadPlanner):
    def __init__(self, tensor: torch.Tensor) -> None:
        super().__init__()
        self._tensor = tensor

    def lookup_tensor(self, index: dcp.MetadataIndex) -> torch.Tensor:
        return self._tensor


class _Ignored:
    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, _: object) -> None:
        pass


class _IndexUnpickler(pickle.Unpickler):
    """torch's own reader would run any code that a downloaded checkpoint names."""

    def find_class(self, module: str, name: str) -> Any:
        if module == dcp.__name__ and getattr(found := vars(dcp).get(name), "__module__", None) == module:
            return found
        if module == "torch" and isinstance(found := vars(torch).get(name), torch.dtype):
            return found
        return super().find_class(module, name) if (module, name) in _INDEX_CLASSES else _Ignored
