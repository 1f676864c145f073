"""Where a model computes."""

from ng_core.protocol.errors import UsageError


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
