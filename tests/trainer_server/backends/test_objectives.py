"""Supervised losses, the critic and replayed cuts, each against a plain pass over one sequence at a time."""

import random
from dataclasses import replace

import pytest

from tests.support.backends import (
    VOCABULARY,
    assert_same_gradient,
    gradients_of,
    plain_copy,
    plain_logprobs,
    random_pairs,
    random_samples,
)


def test_sft_is_the_mean_cross_entropy(learner_of):
    learner, samples = learner_of(loss="sft", micro_batch_tokens=40), random_samples()
    model = plain_copy(learner)
    loss = -sum(plain_logprobs(model, sample)[0].sum() * sample.weight for sample in samples)
    loss.backward()
    total, count = learner.evaluate(samples)["loss"]
    [found], metrics = gradients_of(learner, [samples])
    assert_same_gradient(found, model)
    assert (metrics["loss"], total / count) == pytest.approx((loss.item(), loss.item()))
    assert "logprob_abs_diff" not in metrics


@pytest.mark.parametrize("lora", [False, True])
def test_dpo_is_exact_where_a_pair_is_split_over_passes(learner_of, lora):
    import torch

    learner, samples = learner_of(loss="dpo", dpo_beta=0.3, micro_batch_tokens=1, lora=lora), random_pairs()
    reference = plain_copy(learner)
    assert learner.update([samples], 1e-3, 0)["loss"] == pytest.approx(0.6931, abs=1e-4)
    model = plain_copy(learner)
    ratios = [plain_logprobs(model, one)[0].sum() - plain_logprobs(reference, one)[0].sum().detach() for one in samples]
    margins = 0.3 * (torch.stack(ratios[::2]) - torch.stack(ratios[1::2]))
    loss = -torch.nn.functional.logsigmoid(margins).mean()
    loss.backward()
    [found], metrics = gradients_of(learner, [samples])
    assert_same_gradient(found, model)
    assert (metrics["loss"], metrics["preference_accuracy"]) == pytest.approx((loss.item(), 1), rel=1e-4)


def test_the_critic_learns_the_returns_and_is_resumed(learner_of, tmp_path):
    fields = {"advantage": "gae", "critic": {"learning_rate": 0.1}}
    learner = learner_of(**fields)
    samples = [replace(one, advantages=[one.group] * len(one.positions)) for one in random_samples()[:5]]
    errors = [learner.update([samples], 0, 1)["value_loss"] for _ in range(30)]
    assert errors[-1] < errors[0] / 10
    learner.save(tmp_path / "saved")
    resumed = learner_of(checkpoint=tmp_path / "saved", **fields)
    for _ in range(2):
        assert resumed.update([samples], 1e-3, 1) == pytest.approx(learner.update([samples], 1e-3, 1))


def test_a_token_is_scored_among_those_that_the_sampler_kept(learner_of):
    import torch

    chance, learner = random.Random(0), learner_of(micro_batch_tokens=400)
    model, samples = plain_copy(learner), []
    for sample in random_samples():
        drawn = [sample.ids[at] for at in sample.positions]
        kept = [[id, *chance.sample(range(VOCABULARY), chance.randrange(6))] if id % 3 else None for id in drawn]
        logits = model(input_ids=torch.tensor([sample.ids])).logits[0, [at - 1 for at in sample.positions]]
        rows = zip(logits / torch.tensor(sample.temperatures)[:, None], drawn, kept, strict=True)
        logprobs = torch.stack(
            [row[id] - row[list(set(ids or range(VOCABULARY)))].logsumexp(0) for row, id, ids in rows]
        )
        (-sample.weight * torch.tensor(sample.advantages) * logprobs).sum().backward()
        samples.append(replace(sample, kept_ids=kept, logprobs=logprobs.tolist()))
    [found], metrics = gradients_of(learner, [samples])
    assert_same_gradient(found, model)
    assert metrics["logprob_abs_diff"] < 1e-5
