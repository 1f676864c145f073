"""Replies that were sampled under a grammar, against a plain pass with llguidance's own masks."""

from dataclasses import replace

import pytest

from ng_core.protocol.errors import RunError
from tests.support.backends import assert_same_gradient, gradients_of, plain_copy, save_random_model
from tests.support.families import FORMATS, tokenizer_for
from tests.support.models import masked
from trainer_server.data.batching import TrainingSample


@pytest.fixture
def tokenizer(tmp_path):
    tokenizer = tokenizer_for(FORMATS["Qwen 3"])
    tokenizer.save_pretrained(tmp_path / "tokenizer")
    save_random_model(tmp_path / "model", tmp_path / "tokenizer", settings={"vocab_size": len(tokenizer) + 5})
    return tokenizer


def sample_of(tokenizer, *turns, advantage=1.0):
    """A turn is a reply and the body of its grammar, or None."""
    ids, positions, grammars = [], [], []
    for text, body in turns:
        ids += tokenizer.encode("Go.")
        reply = [*tokenizer.encode(text), tokenizer.eos_token_id]
        positions += range(len(ids), len(ids) + len(reply))
        if body:
            grammars.append((len(ids), len(ids) + len(reply), f"start: {body} <[{tokenizer.eos_token_id}]>"))
        ids += reply
    count = len(positions)
    return TrainingSample(0, ids, positions, [0.0] * count, [0.7] * count, [advantage] * count, 0.1, 0, grammars)


def plain_pass(model, tokenizer, sample):
    import llguidance.hf
    import torch

    logits = model(input_ids=torch.tensor([sample.ids])).logits[0] / 0.7
    rows = list(logits)
    for start, end, grammar in sample.grammars:
        vocabulary = llguidance.hf.from_tokenizer(tokenizer, logits.shape[1])
        rows[start - 1 : end - 1] = masked(logits[start - 1 : end - 1], vocabulary, grammar, sample.ids[start:end])
    spread = torch.distributions.Categorical(logits=torch.stack([rows[at - 1] for at in sample.positions]))
    return spread.log_prob(torch.tensor([sample.ids[at] for at in sample.positions])), spread.entropy()


@pytest.mark.parametrize("fields", [{}, {"micro_batch_tokens": 8, "entropy_coefficient": 0.1, "kl_coefficient": 0.3}])
def test_logprobs_and_gradients_are_those_under_the_masks(learner_of, tokenizer, fields):
    learner = learner_of(**fields)
    model = plain_copy(learner)
    # The first three have the same tokens, under other masks.
    samples = [sample_of(tokenizer, ("n=12", body)) for body in ('"n=" /[0-9]+/', "/[a-z]=[12]{2}/", None)]
    samples.append(sample_of(tokenizer, ("n=7", '"n=" /[0-9]+/'), ("free", None), ("no", "/yes|no/"), advantage=-1.0))
    for number, sample in enumerate(samples):
        logprobs, entropy = plain_pass(model, tokenizer, sample)
        loss = -sample.advantages[0] * logprobs - fields.get("entropy_coefficient", 0) * entropy
        (loss.sum() * sample.weight).backward()
        samples[number] = replace(sample, logprobs=logprobs.tolist())
    [found], metrics = gradients_of(learner, [samples])
    assert_same_gradient(found, model)
    assert metrics["logprob_abs_diff"] < 1e-5


def test_a_forced_token_has_no_gradient(learner_of, tokenizer):
    learner = learner_of(entropy_coefficient=0.1, kl_coefficient=0.3)
    [found], metrics = gradients_of(learner, [[sample_of(tokenizer, ("fixed", '"fixed"'))]])
    assert (found.abs().max().item(), metrics["logprob_abs_diff"]) == (0, 0)


def test_a_reply_that_its_grammar_does_not_allow_stops_the_run(learner_of, tokenizer):
    with pytest.raises(RunError, match=r"does not allow the id .* at place 2"):
        learner_of().update([[sample_of(tokenizer, ("n=x", '"n=" /[0-9]+/'))]], 1e-2, 0)
