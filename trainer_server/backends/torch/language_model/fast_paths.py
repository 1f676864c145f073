"""The trainer's fast paths. Each is tried at start-up against the plainer one, and is left if it fails or differs."""

import logging
import random
from collections.abc import Callable

import torch

from ng_core.modeling.attention import AttentionShape, set_attention, survey
from ng_core.modeling.checks import (
    Differs,
    describe_failure,
    plain_logits,
    refuse_overflow,
    require_close,
    require_same_logits,
)
from trainer_server.backends.torch.language_model.micro_batch import MicroBatch
from trainer_server.backends.torch.language_model.packing import Pack, packs
from trainer_server.backends.torch.language_model.scorer import Scorer
from trainer_server.backends.torch.language_model.tree_attention import ATTENTION, FlexTree, PlainTree, Tree
from trainer_server.data.batching import TrainingSample
from trainer_server.distributed import sharding

logger = logging.getLogger(__name__)
# How far a compiled model's gradient may be from the plain one's, as a share of its norm.
_GRADIENT_TOLERANCES = {torch.float32: 1e-2, torch.float16: 0.1, torch.bfloat16: 0.3}


def try_trees(scorer: Scorer) -> None:
    """Before the model is sharded."""
    model = scorer.model
    refuse_overflow(model, scorer.dtype)
    original = model.config._attn_implementation
    first = [3, 4, 5, 6, 7]
    second = [3, 4, 8, 9, 10, 11]

    def check() -> None:
        expected = plain_logits(model, second[:-1])[2:]
        scorer.attention_shapes = survey(model)
        scorer.tree = PlainTree
        set_attention(model, ATTENTION)
        [pack] = packs([_sample(first, 4), _sample(second, 3)], 100)
        with torch.no_grad():
            found = scorer.logits(scorer(MicroBatch(pack, model.device, 100)))
        require_same_logits(found[-len(expected) :], expected, scorer.dtype)

    if not _passes(check, "this model is trained one sequence at a time, which is slower"):
        set_attention(model, original)
        scorer.tree = None


def try_flex_attention(scorer: Scorer, device: torch.device) -> None:
    def check() -> None:
        for shape in set(scorer.attention_shapes):
            found, expected = (_attention_and_gradients(t, shape, device, scorer.dtype) for t in (FlexTree, PlainTree))
            for pair in zip(found, expected, strict=True):
                require_close(*pair, scorer.dtype)

    if scorer.tree and _passes(check, "attention does without FlexAttention, which is slower"):
        scorer.tree = FlexTree


def try_compiling(scorer: Scorer, device: torch.device, loss_scale: float) -> None:
    trained = [parameter for parameter in scorer.parameters() if parameter.requires_grad]
    # Those of the first layers, which the whole backward pass lies before.
    watched = [parameter for parameter in trained if parameter.dim() == 2][1:9] or trained
    batch = MicroBatch(_probe_pack(), device, 512)

    def outcome() -> tuple[torch.Tensor, torch.Tensor]:
        with torch.set_grad_enabled(bool(watched)):
            states = scorer(batch)
            logprobs, _ = scorer.logprobs(states, batch.stretches[0], entropy_grad=False)
        gradients = (
            torch.autograd.grad(logprobs.mean() * loss_scale, watched, materialize_grads=True) if watched else ()
        )
        with torch.no_grad():
            return scorer.logits(states[::8]), torch.cat([logprobs[:0], *(part.flatten() for part in gradients)])

    def check() -> None:
        expected_logits, expected = outcome()
        scorer.is_compiled = True
        found_logits, found = outcome()
        require_same_logits(found_logits, expected_logits, scorer.dtype)
        if not (found - expected).norm() <= _GRADIENT_TOLERANCES[scorer.dtype] * expected.norm():
            raise Differs("its gradient differs")

    if scorer.tree:
        logger.info("compiling the layers; a first run takes minutes")
        scorer.is_compiled = _passes(check, "the layers are not compiled, which is slower")


def _passes(check: Callable[[], None], otherwise: str) -> bool:
    """On all ranks, because they must take the same path."""
    try:
        check()
        problem = None
    except Exception as error:
        problem = describe_failure(error)
    if problems := list(filter(None, sharding.from_all(problem))):
        logger.warning("%s: %s", otherwise, problems[0])
    return not problems


def _sample(ids: list[int], prompt_length: int) -> TrainingSample:
    count = len(ids) - prompt_length
    return TrainingSample(0, ids, list(range(prompt_length, len(ids))), [0] * count, [1] * count, [0] * count)


def _probe_pack() -> Pack:
    """A prompt that fills one block of FlexAttention's, with replies that end inside of others."""
    chance = random.Random(0)
    prompt = chance.choices(range(3, 12), k=150)
    replies = [chance.choices(range(3, 12), k=length) for length in (5, 60, 100, 100)]
    [pack] = packs([_sample(prompt + reply, len(prompt)) for reply in replies], 1000)
    return pack


def _attention_and_gradients(
    kind: type[Tree], shape: AttentionShape, device: torch.device, dtype: torch.dtype
) -> list[torch.Tensor]:
    """For random inputs that are the same each time. Each result is [token, head, channel]."""
    pack = _probe_pack()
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
