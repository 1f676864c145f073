"""What each attention layer of a model computes, and that computation in plain torch.

The sampler and the trainer both put their own attention behind transformers' layers. This says whether a model allows
that, and is the plain path that their faster kernels are compared with.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Protocol

import torch
import transformers
from torch.nn.functional import scaled_dot_product_attention
from transformers import PreTrainedModel

from ng_core.modeling.vision.families import VISION_FAMILIES

_SURVEY = "rollmesh_survey"
_KNOWN_LAYER_TYPES = {"full_attention", "sliding_attention"}


class Unsupported(Exception):
    """The model needs more than causal attention with a window and a cap."""


@dataclass(frozen=True)
class AttentionShape:
    heads: int
    kv_heads: int
    key_channels: int
    value_channels: int
    scale: float
    # How many tokens a query sees, its own included. 0 is all of them.
    window: int
    # Scores become `softcap * tanh(score / softcap)`. 0 is no cap.
    softcap: float


class SurveyedAttention(Protocol):
    """This is one of a model's attention modules, on which `survey` notes what it computes."""

    attention_shape: AttentionShape


@dataclass(frozen=True)
class _Mask:
    """Stands in for a mask during the survey. The window is None if it is no causal mask with one."""

    window: int | None


def survey(model: PreTrainedModel) -> list[AttentionShape]:
    """The attention calls of one pass, in order. Each attention module is given its `attention_shape`.

    A window shows only on long inputs, so it is read from the mask that the model asks for, not from its output.
    """
    config = model.config.get_text_config()
    layer_types = set(getattr(config, "layer_types", None) or ())
    if unknown := layer_types - _KNOWN_LAYER_TYPES:
        raise Unsupported(f"it has layers of the type {min(unknown)}")
    may_have_window = "sliding_attention" in layer_types or bool(getattr(config, "sliding_window", None))
    shapes = []

    def record(
        module: SurveyedAttention,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        mask: object,
        **options: Any,
    ) -> tuple[torch.Tensor, None]:
        if options.get("s_aux") is not None:
            raise Unsupported("its attention has sinks")
        if mask is None and not may_have_window:
            window = 0
        elif isinstance(mask, _Mask) and mask.window is not None:
            window = mask.window
        else:
            raise Unsupported("its mask is not causal, with or without a window")
        module.attention_shape = AttentionShape(
            heads=query.shape[1],
            kv_heads=key.shape[1],
            key_channels=key.shape[3],
            value_channels=value.shape[3],
            scale=float(options.get("scaling") or key.shape[3] ** -0.5),
            window=window,
            softcap=float(options.get("softcap") or 0),
        )
        shapes.append(module.attention_shape)
        return value.new_zeros(1, query.shape[2], query.shape[1], value.shape[3]), None

    transformers.AttentionInterface.register(_SURVEY, record)
    transformers.AttentionMaskInterface.register(_SURVEY, _describe_mask)
    with attention_of(model, _SURVEY), torch.no_grad():
        model.base_model(input_ids=torch.tensor([[3, 4]], device=model.device), use_cache=False)
    if not shapes:
        raise Unsupported("its layers take no other attention function")
    return shapes


def _describe_mask(*, mask_function: Callable[..., torch.Tensor], **options: Any) -> _Mask:
    window = options.get("local_size") or 0
    # Just past a multiple of the size, where a window and a chunk differ most.
    query = torch.tensor(2 * window + 1)
    keys = torch.arange(2 * window + 4)
    device = options.get("device", "cpu")
    first = torch.tensor(0)
    found = mask_function(*(index.to(device) for index in (first, first, query, keys)))
    expected = (keys <= query) & in_window(query, keys, window)
    return _Mask(window if found.cpu().equal(expected) else None)


@contextmanager
def attention_of(model: PreTrainedModel, name: str) -> Iterator[None]:
    """Meanwhile the model's layers call the attention function that is registered under this name."""
    original = model.config._attn_implementation
    set_attention(model, name)
    try:
        yield
    finally:
        set_attention(model, original)


def set_attention(model: PreTrainedModel, name: str) -> None:
    """A vision tower keeps its own, which is not causal and knows no cache."""
    has_tower = model.config.model_type in VISION_FAMILIES
    model.set_attn_implementation({"": name, "text_config": name} if has_tower else name)


def in_window(query_positions: torch.Tensor, key_positions: torch.Tensor, window: int) -> torch.Tensor:
    distance = query_positions - key_positions
    return distance < window if window else torch.ones_like(distance, dtype=torch.bool)


def attend(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, visible: torch.Tensor, scale: float, softcap: float
) -> torch.Tensor:
    """All are [batch, head, token, channel], and `visible` broadcasts to [batch, head, query, key]."""
    # On a GPU, the kernels that take a mask want as many key heads as query heads.
    if (repeats := query.shape[1] // key.shape[1]) > 1 and (softcap or not query.is_cpu):
        key = key.repeat_interleave(repeats, dim=1)
        value = value.repeat_interleave(repeats, dim=1)
    if not softcap:
        return scaled_dot_product_attention(query, key, value, visible, scale=scale, enable_gqa=query.is_cpu)
    scores = (query @ key.mT).float() * scale
    scores = softcap * torch.tanh(scores / softcap)
    return scores.masked_fill(~visible, -torch.inf).softmax(dim=-1).to(value.dtype) @ value
