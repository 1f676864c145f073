"""The fast path against a plain pass over one sequence at a time."""

import copy
import math
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ng_core.protocol.errors import UsageError
from tests.support.backends import random_samples, save_random_model
from trainer_server.backends.torch.language_model.packing import packs
from trainer_server.config import TrainerConfig
from trainer_server.data.batching import Sample


@pytest.fixture
def backend_of(guesser, tmp_path):
    def make(family="llama", settings=None, checkpoint=None, **fields):
        from trainer_server.backends.torch.language_model.backend import LanguageModel

        if not (folder := tmp_path / "model").exists():
            save_random_model(folder, guesser, family, settings)
        config = TrainerConfig(model_server="m", sources={}, device="cpu", max_grad_norm=None, **fields)
        return LanguageModel(config, str(folder), None, checkpoint)

    return make


def plain_logprobs(model, sample):
    import torch

    logits = model(input_ids=torch.tensor([sample.ids])).logits[0, [at - 1 for at in sample.positions]]
    every = (logits / torch.tensor(sample.temperatures)[:, None]).log_softmax(1)
    return every[range(len(every)), [sample.ids[at] for at in sample.positions]], -(every.exp() * every).sum(1)


def plain_copy(backend):
    model = copy.deepcopy(backend.weights.model).eval()
    for module in model.modules():
        vars(module).pop("forward", None)  # Where activations are checkpointed.
    model.set_attn_implementation("eager")
    model.zero_grad()
    return model


def gradients_of(backend, mini_batches):
    import torch

    found, parameters = [], backend.weights.parameters.values()
    hook = backend.optimizer.register_step_pre_hook(
        lambda *_: found.append(torch.cat([parameter.grad.flatten() for parameter in parameters]))
    )
    metrics = backend.update(mini_batches, 1e-2)
    hook.remove()
    return found, metrics


def assert_same_gradient(found, model, tolerance=1e-4):
    import torch

    expected = torch.cat([parameter.grad.flatten() for parameter in model.parameters() if parameter.requires_grad])
    assert (found - expected).norm() / expected.norm() < tolerance


EXTRA_TERMS = {"kl_coefficient": 0.3, "entropy_coefficient": 0.1}
CASES = {
    "plain": {},
    "small micro-batches": {"micro_batch_tokens": 40},
    "activation checkpointing": {"activation_checkpointing": True},
    "lora": {"lora": True},
    "kl and entropy": EXTRA_TERMS,
    "all together": {"lora": True, "activation_checkpointing": True, **EXTRA_TERMS},
    "qwen3": {"family": "qwen3"},
    "sliding window": {"family": "mistral", "settings": {"sliding_window": 16}, "activation_checkpointing": True},
    "scaled logits": {"family": "granite", "settings": {"logits_scaling": 4}},
}


@pytest.mark.parametrize("case", CASES)
def test_gradients_match_a_plain_implementation(backend_of, case):
    import torch

    fields, samples = CASES[case], random_samples()
    backend = backend_of(**fields)
    assert backend.forward.takes_trees == ("settings" not in fields)
    reference = plain_copy(backend)
    backend.update([samples], 1e-2)  # Away from the reference, and from LoRA's zeros.
    model, layer_calls, differences = plain_copy(backend), [], []
    for sample in samples:
        logprobs, entropy = plain_logprobs(model, sample)
        ratio, advantages = (logprobs - torch.tensor(sample.logprobs)).exp(), torch.tensor(sample.advantages)
        loss = -torch.min(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages)
        away = plain_logprobs(reference, sample)[0].detach() - logprobs
        loss += (
            fields.get("kl_coefficient", 0) * (away.exp() - away - 1) - fields.get("entropy_coefficient", 0) * entropy
        )
        (loss.sum() * sample.weight).backward()
        differences += ratio.log().abs().tolist() if sample.group != 1 or "kl_coefficient" in fields else []
    backend.weights.model.model.layers[0].mlp.register_forward_pre_hook(lambda *_: layer_calls.append(1))
    [found], metrics = gradients_of(backend, [samples])
    assert_same_gradient(found, model)
    assert metrics["logprob_abs_diff"] == pytest.approx(sum(differences) / len(differences), rel=1e-3)
    assert metrics["groups_skipped_share"] == pytest.approx(0 if "kl_coefficient" in fields else 1 / 3)
    if case in ("plain", "activation checkpointing"):
        assert len(layer_calls) == (1 if case == "plain" else 2)


def test_activation_checkpointing_brings_no_dropout(backend_of):
    found = []
    for checkpointing in (False, True):
        backend = backend_of("opt", {"ffn_dim": 64, "dropout": 0.5}, activation_checkpointing=checkpointing)
        found += gradients_of(backend, [random_samples()[:3]])[0]
    assert (found[0] - found[1]).norm() / found[0].norm() < 1e-5


def test_lora_on_experts_and_its_mistakes(backend_of, tmp_path):
    from ng_core.modeling.weights import check_weights, shapes_in

    backend = backend_of("qwen3_moe", {"num_experts": 2, "num_experts_per_tok": 1}, lora=True)
    backend.export(tmp_path / "export")
    check_weights(tmp_path / "export", shapes_in(tmp_path / "model"), tied_embeddings=False)
    with pytest.raises(UsageError, match="no linear layer 'v_prj'; did you mean 'v_proj'"):
        backend_of(lora={"target_modules": ["q_proj", "v_prj"]})
    backend.save(tmp_path / "checkpoint")
    backend.update([random_samples()[:3]], 1e-2)
    backend.finish(tmp_path / "model")
    with pytest.raises(UsageError, match="have changed"):
        backend_of(lora=True, checkpoint=tmp_path / "checkpoint")


def test_a_later_mini_batch_is_clipped_against_the_steps_starting_weights(backend_of):
    import torch

    backend, samples = backend_of(loss="decoupled_ppo"), random_samples()
    start, moved = plain_copy(backend), []
    backend.optimizer.register_step_post_hook(lambda *_: moved.append(plain_copy(backend)))
    [_, found], _ = gradients_of(backend, [samples[:3], samples[5:8]])
    for sample in samples[5:8]:
        before, advantages = plain_logprobs(start, sample)[0].detach(), torch.tensor(sample.advantages)
        ratio = (plain_logprobs(moved[0], sample)[0] - before).exp()
        weight = (before - torch.tensor(sample.logprobs)).exp().clamp(max=5)
        (-sample.weight * weight * torch.min(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages)).sum().backward()
    assert_same_gradient(found, moved[0])


def test_a_batch_without_advantage_needs_no_backward_pass_but_is_still_compared(backend_of):
    metrics = backend_of().update([[sample for sample in random_samples() if sample.group == 1]], 1e-2)
    assert (metrics["tokens_computed"], metrics["grad_norm"], metrics["logprob_abs_diff"] > 0) == (0, 0, True)


@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_a_non_finite_loss_never_reaches_the_weights(backend_of, poison):
    backend, [first, *rest] = backend_of(), random_samples()
    before = plain_copy(backend).state_dict()
    assert backend.update([[replace(first, advantages=[poison]), *rest]], 1e-2)["updates_skipped"] == 1
    assert all(tensor.equal(before[name]) for name, tensor in backend.weights.model.state_dict().items())
    assert backend.update([rest], 1e-2)["updates_skipped"] == 0


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("lora", [False, True])
def test_an_export_is_the_trained_model_and_a_checkpoint_goes_on_exactly(backend_of, tmp_path, lora, dtype):
    import transformers

    from ng_core.modeling.weights import check_weights, shapes_in

    backend, samples = backend_of(lora=lora, dtype=dtype), random_samples()[:3]
    assert backend.forward.takes_trees
    backend.update([samples], 1e-2)
    backend.export(tmp_path / "export")
    check_weights(tmp_path / "export", shapes_in(tmp_path / "model"), tied_embeddings=False)
    exported = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "export", dtype="float32")
    found, expected = (plain_logprobs(model, samples[2])[0] for model in (exported, plain_copy(backend).float()))
    assert (found - expected).abs().max() < (1e-4 if dtype == "float32" else 0.1)

    backend.offload()
    assert not any(parameter.grad.untyped_storage().nbytes() for parameter in backend.weights.parameters.values())
    backend.save(tmp_path / "checkpoint")
    resumed = backend_of(lora=lora, dtype=dtype, checkpoint=tmp_path / "checkpoint")
    assert resumed.update([samples], 1e-2) == backend.update([samples], 1e-2)
    assert all(value.equal(backend.weights.parameters[name]) for name, value in resumed.weights.parameters.items())


@given(st.lists(st.lists(st.integers(0, 2), min_size=2, max_size=8), min_size=1, max_size=8), st.integers(1, 20))
def test_a_pack_holds_each_prefix_once_and_within_its_budget(sequences, budget):
    found = list(packs([Sample(0, ids, [len(ids) - 1], [0], [1], [1]) for ids in sequences], budget))
    assert sorted(sample.ids for pack in found for sample in pack.samples) == sorted(sequences)
    for pack in found:
        paths = {at: [*b.ancestors, *range(b.start, at + 1)] for b in pack.branches for at in range(b.start, b.end)}
        prefixes = [tuple(pack.ids[place] for place in paths[at]) for at in range(len(pack.ids))]
        assert len(set(prefixes)) == len(prefixes)
        assert pack.positions == [len(prefix) - 1 for prefix in prefixes]
        assert [prefixes[at] for at in pack.predictors] == [tuple(sample.ids[:-1]) for sample in pack.samples]
        assert len(pack.ids) <= budget or len(pack.branches) == 1
