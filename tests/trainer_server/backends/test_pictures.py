"""Training on pictures, against transformers' own pass."""

import contextlib

import pytest

from ng_core.protocol.errors import UsageError
from tests.support.backends import assert_same_gradient, gradients_of, policy_of
from tests.support.vision_models import FAMILIES, Prompts, Reference, asking, picture, samples_of
from trainer_server.config import TrainerConfig
from trainer_server.distributed.ranks import Ranks

pytestmark = pytest.mark.training


def learner_of(folder, checkpoint=None, policy=None, **fields):
    from trainer_server.learner import TorchLearner

    config = TrainerConfig(model_server="m", sources={}, max_grad_norm=None, **fields)
    return TorchLearner(config, policy_of(folder, **policy or {}), checkpoint)


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("family", FAMILIES)
def test_the_gradient_is_that_of_transformers(vision_model, family, frozen):
    from ng_core.modeling.vision.families import vision_tower

    reference = Reference(vision_model(family))
    for part in vision_tower(reference.model):
        part.requires_grad_(not frozen)
    samples, loss = samples_of(vision_model(family), reference)
    loss.backward()
    learner = learner_of(vision_model(family), freeze_vision_tower=frozen, activation_checkpointing=family == "gemma3")
    [found], metrics = gradients_of(learner, [samples])
    assert metrics["logprob_abs_diff"] < 1e-5
    assert metrics["tokens_computed"] < sum(sample.positions[-1] for sample in samples)
    assert_same_gradient(found, reference.model)
    towers = (vision_tower(model) for model in (learner.backend.weights.model, reference.model))
    for trained, start in zip(*towers, strict=True):
        assert all(a.equal(b) for a, b in zip(trained.parameters(), start.parameters(), strict=True)) == frozen


@pytest.mark.parametrize("frozen", [False, True])
def test_lora_adapts_the_tower_unless_it_is_frozen(vision_model, frozen):
    folder = vision_model("qwen3_vl")
    learner = learner_of(folder, lora={"rank": 2}, freeze_vision_tower=frozen)
    learner.update([samples_of(folder, Reference(folder))[0]], 1e-2, 0)
    moved = [name for name, value in learner.backend.weights.parameters.items() if "lora_B" in name and value.any()]
    assert moved
    assert any(".visual." in name for name in moved) != frozen


@pytest.mark.parametrize(("family", "settings"), [("idefics3", {"do_image_splitting": False}), ("gemma3", None)])
def test_the_saved_model_loads_with_its_processor(vision_model, family, settings, tmp_path):
    learner_of(vision_model(family), policy={"image_processor_kwargs": settings}).backend.finish(tmp_path)
    messages = [asking(picture(0, 32, 16), "What?")]
    expected = Prompts(vision_model(family), image_processor_kwargs=settings or {})(messages)
    assert Reference(tmp_path).inputs(messages)["input_ids"][0].tolist() == expected.ids
    assert Prompts(tmp_path)(messages) == expected


def test_a_model_without_a_tower_has_none_to_freeze(guesser):
    with pytest.raises(UsageError, match="has no vision tower"):
        learner_of(guesser, freeze_vision_tower=True)


@pytest.mark.slow
@pytest.mark.parametrize("fields", [{}, {"freeze_vision_tower": True}, {"lora": {"rank": 2}, "kl_coefficient": 0.1}])
def test_two_ranks_of_which_one_has_no_picture(vision_model, fields):
    folder = vision_model("qwen3_vl")
    samples, _ = samples_of(folder, Reference(folder))
    batches = [[samples[0], samples[-1]]]
    config = TrainerConfig(model_server="m", sources={}, ranks=2, micro_batch_tokens=1, **fields)
    alone = learner_of(folder, micro_batch_tokens=1, **fields)
    with contextlib.closing(Ranks(config)) as ranks:
        ranks.gather()
        ranks.load(config, policy_of(folder), None)
        found, expected = (each.update(batches, 1e-3, 0) for each in (ranks, alone))
    assert found == pytest.approx(expected, rel=1e-3, abs=1e-5)
