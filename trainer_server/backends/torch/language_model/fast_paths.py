"""A model's fast paths. Each is tried at start-up against the plainer one, and is left if it fails or differs."""

import logging

import torch

from ng_core.modeling.attention import set_attention, survey
from ng_core.modeling.checks import (
    Differs,
    plain_logits,
    refuse_overflow,
    require_same_logits,
)
from trainer_server.backends.common.micro_batch import MicroBatch
from trainer_server.backends.common.packing import packs
from trainer_server.backends.common.probes import passes, probe_pack, probe_sample
from trainer_server.backends.common.tree_attention import ATTENTION, PlainTree
from trainer_server.backends.torch.language_model.scorer import Scorer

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
        [pack] = packs([probe_sample(first, 4), probe_sample(second, 3)], 100)
        with torch.no_grad():
            found = scorer.logits(scorer(MicroBatch(pack, model.device, 100)))
        require_same_logits(found[-len(expected) :], expected, scorer.dtype)

    if not passes(check, "this model is trained one sequence at a time, which is slower"):
        set_attention(model, original)
        scorer.tree = None


def try_compiling(scorer: Scorer, device: torch.device, loss_scale: float) -> None:
    trained = [parameter for parameter in scorer.parameters() if parameter.requires_grad]
    # Those of the first layers, which the whole backward pass lies before.
    watched = [parameter for parameter in trained if parameter.dim() == 2][1:9] or trained
    batch = MicroBatch(probe_pack(), device, 512)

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
        scorer.is_compiled = passes(check, "the layers are not compiled, which is slower")
