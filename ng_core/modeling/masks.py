"""A grammar's masks as tensors."""

import torch

from ng_core.modeling.devices import to_device


def stacked(masks: list[bytes], device: torch.device) -> torch.Tensor:
    """[mask, byte]."""
    joined = torch.frombuffer(bytearray().join(masks), dtype=torch.uint8)
    return to_device(joined.view(len(masks), -1), device)


def ruled_out(masks: torch.Tensor, vocabulary: int) -> torch.Tensor:
    """[row, byte] to [row, vocabulary]."""
    bits = (2 ** torch.arange(8, device=masks.device)).to(torch.uint8)
    return ~(masks[:, :, None] & bits).flatten(1)[:, :vocabulary].bool()
