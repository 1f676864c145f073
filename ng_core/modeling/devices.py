"""Where a model computes. Importing this loads no torch."""

import os
from typing import TYPE_CHECKING

from ng_core.protocol.errors import UsageError

if TYPE_CHECKING:
    import torch


def prefer_huge_pages() -> None:
    """Before torch is imported. On a CPU, the page faults of new large tensors take a tenth of an update."""
    if os.path.exists("/sys/kernel/mm/transparent_hugepage"):
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")


def choose_device(device: str, dtype: str) -> tuple[str, str]:
    """`auto` is the GPU in bf16 where there is one, else the CPU in fp32."""
    import torch

    if device == "auto":
        device = "cuda" if torch.cuda.is_available() else "cpu"
    elif device.startswith("cuda") and not torch.cuda.is_available():
        raise UsageError(f"device is '{device}', but torch sees no GPU")
    if dtype == "auto":
        dtype = "bfloat16" if device.startswith("cuda") else "float32"
    return device, dtype


def gpu_uuid(device: "torch.device") -> str:
    """The name that all processes know a GPU by, without nvidia-smi's `GPU-` before it."""
    import torch

    return str(torch.cuda.get_device_properties(device).uuid)


def to_device(tensor: "torch.Tensor", device: "torch.device") -> "torch.Tensor":
    """A plain copy to a GPU would wait for all the work that is queued there."""
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


def free_memory(device: "torch.device") -> int:
    """The bytes of a GPU that this process could still take, with those that its allocator holds unused."""
    import torch

    unused: int = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return int(torch.cuda.mem_get_info(device)[0]) + unused
