"""Trying a fast path at start-up against the plainer one. It is left if it fails or differs."""

import logging
import random
from collections.abc import Callable

import torch

from ng_core.modeling.attention import AttentionShape
from ng_core.modeling.checks import describe_failure, require_close
from trainer_server.backends.common.network import Network
from trainer_server.backends.common.packing import Pack, packs
from trainer_server.backends.common.tree_attention import FlexTree, PlainTree, Tree
from trainer_server.data.batching import TrainingSample
from trainer_server.distributed import sharding

logger = logging.getLogger(__name__)


def try_flex_attention(network: Network, device: torch.device) -> None:
    def check() -> None:
        for shape in set(network.attention_shapes):
            found, expected = (_attention_and_gradients(t, shape, device, network.dtype) for t in (FlexTree, PlainTree))
            for pair in zip(found, expected, strict=True):
                require_close(*pair, network.dtype)

    if network.tree and passes(check, "attention does without FlexAttention, which is slower"):
        network.tree = FlexTree


def passes(check: Callable[[], None], otherwise: str) -> bool:
    """On all ranks, because they must take the same path."""
    try:
        check()
        problem = None
    except Exception as error:
        problem = describe_failure(error)
    if problems := list(filter(None, sharding.from_all(problem))):
        logger.warning("%s: %s", otherwise, problems[0])
    return not problems


def probe_sample(ids: list[int], prompt_length: int) -> TrainingSample:
    count = len(ids) - prompt_length
    return TrainingSample(0, ids, list(range(prompt_length, len(ids))), [0] * count, [1] * count, [0] * count)


def probe_pack() -> Pack:
    """A prompt that fills one block of FlexAttention's, with replies that end inside of others."""
    chance = random.Random(0)
    prompt = chance.choices(range(3, 12), k=150)
    replies = [chance.choices(range(3, 12), k=length) for length in (5, 60, 100, 100)]
    [pack] = packs([probe_sample(prompt + reply, len(prompt)) for reply in replies], 1000)
    return pack


def _attention_and_gradients(
    kind: type[Tree], shape: AttentionShape, device: torch.device, dtype: torch.dtype
) -> list[torch.Tensor]:
    """For random inputs that are the same each time. Each result is [token, head, channel]."""
    pack = probe_pack()
    generator = torch.Generator().manual_seed(0)
    tree = kind(pack, {shape.window}, device)
    size = len(pack.ids)
    padded = tree.ids.shape[1]

    def random_tensor(heads: int, channels: int) -> torch.Tensor:
        return torch.randn(size, heads, channels, generator=generator).to(device, dtype).requires_grad_()

    inputs = [
        random_tensor(shape.heads, shape.key_channels),
        random_tensor(shape.kv_heads, shape.key_channels),
        random_tensor(shape.kv_heads, shape.value_channels),
    ]
    query, key, value = (
        torch.nn.functional.pad(t, (0, 0, 0, 0, 0, padded - size))[None].transpose(1, 2) for t in inputs
    )
    output = tree.attend(query, key, value, shape)[0].transpose(0, 1)[:size]
    return [output, *torch.autograd.grad(output, inputs, random_tensor(shape.heads, shape.value_channels))]
