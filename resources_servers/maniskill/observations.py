"""ManiSkill's nested observations as our arrays. Every tensor in them has a row for each environment."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch

from ng_core.protocol.arrays import IMAGE, Arrays

# The cameras' pictures, and their matrices.
_NOT_STATE = ("sensor_data", "sensor_param")


def state_parts(observation: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, torch.Tensor]]:
    """Each is [environments, size], and they come in the order in which ManiSkill flattens them."""
    for key, value in observation.items():
        name = prefix + key
        if name in _NOT_STATE:
            continue
        if isinstance(value, Mapping):
            yield from state_parts(value, f"{name}/")
            continue
        tensor = torch.as_tensor(value)
        if tensor.ndim > 3 or (tensor.ndim == 3 and not tensor.is_floating_point()):
            raise ValueError(f"'{name}' has the shape {list(tensor.shape[1:])}: it looks like pixels, not like a state")
        yield name, tensor.reshape(len(tensor), -1).float()


def state_of(observation: Mapping[str, Any]) -> torch.Tensor:
    return torch.cat([part for _, part in state_parts(observation)], dim=1)


def cameras_of(observation: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    """Each is uint8 [environments, height, width, 3]."""
    cameras = {name: data["rgb"] for name, data in observation.get("sensor_data", {}).items() if "rgb" in data}
    for name, pixels in cameras.items():
        if pixels.dtype != torch.uint8:
            raise ValueError(f"the camera '{name}' gives {pixels.dtype}, not bytes")
    return cameras


def arrays_of(observation: Mapping[str, Any], rows: list[int]) -> Arrays:
    """Copies of these environments' rows, because a GPU draws each picture over the last."""
    tensors = {IMAGE + name: pixels for name, pixels in cameras_of(observation).items()}
    tensors["state"] = state_of(observation)
    return {name: tensor[rows].numpy(force=True) for name, tensor in tensors.items()}
