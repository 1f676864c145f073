"""Megatron on four ranks over gloo, against the torch back end in one process."""

from dataclasses import replace

import pytest

from ng_core.protocol.weights import SharedTensors
from tests.support.backends import (
    ARCHITECTURES,
    policy_of,
    random_pairs,
    random_samples,
    save_uneven_model,
)
from trainer_server.backends.base import Form
from trainer_server.config import TrainerConfig

pytestmark = [pytest.mark.megatron, pytest.mark.timeout(900)]
SAMPLES = random_samples()
RATE = 1e-3
TWO_BY_TWO = {"tensor_parallel": 2, "pipeline_parallel": 2}
EXPERTS = ARCHITECTURES["qwen3_moe"][1] | {"norm_topk_prob": True}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
SHORT_CONTEXT = {"rope_theta": 1e4, "original_max_position_embeddings": 64}
# Each has a family with its settings, a layout, and the trainer's fields. CI runs those that are not slow.
CASES = {
    "qwen3": ("qwen3", {}, TWO_BY_TWO, {}),
    "experts": ("qwen3_moe", EXPERTS, {"tensor_parallel": 2, "expert_parallel": 4}, {}),
}
SLOW_CASES = {
    "llama, untied": ("llama", {"tie_word_embeddings": False}, TWO_BY_TWO, {"max_grad_norm": 0.01}),
    "qwen2, with its biases": ("qwen2", {}, TWO_BY_TWO, {"weight_decay": 0.5}),
    "data parallel alone": ("qwen3", {}, {}, {}),
    "tensor and data": ("qwen3", {}, {"tensor_parallel": 2}, {"activation_checkpointing": True}),
    "one layer a stage, or two": ("llama", {"num_hidden_layers": 7}, {"pipeline_parallel": 4}, {}),
    "llama 3's positions": ("llama", {"rope_parameters": LLAMA3 | SHORT_CONTEXT}, TWO_BY_TWO, {}),
    "yarn": ("qwen3", {"rope_parameters": {"rope_type": "yarn", "factor": 4.0} | SHORT_CONTEXT}, TWO_BY_TWO, {}),
    "experts split by tensor": ("qwen3_moe", EXPERTS, TWO_BY_TWO, {"activation_checkpointing": True}),
    "experts in stages": ("qwen3_moe", EXPERTS, {"pipeline_parallel": 2, "expert_parallel": 2}, {}),
    "experts with replicas": (
        "qwen3_moe",
        EXPERTS | {"norm_topk_prob": False},
        {"tensor_parallel": 2, "expert_parallel": 2},
        {"activation_checkpointing": True, "micro_batch_tokens": "auto"},
    ),
    "a reference model": ("qwen3", {}, TWO_BY_TWO, {"kl_coefficient": 0.3, "entropy_coefficient": 0.1}),
    "two mini-batches": ("qwen3", {}, TWO_BY_TWO, {"loss": "gspo", "batches": [SAMPLES[:3], SAMPLES[5:8]]}),
    "a critic": ("qwen3", {}, {"tensor_parallel": 2}, {"advantage": "gae"}),
    "a critic in stages": ("qwen3", {}, TWO_BY_TWO, {"advantage": "gae"}),
    "preference pairs": ("qwen3", {}, TWO_BY_TWO, {"loss": "dpo", "batches": [random_pairs()]}),
    "no advantage at all": ("qwen3", {}, TWO_BY_TWO, {"batches": [SAMPLES[3:5]]}),
    "a loss that is not finite": ("qwen3", {}, TWO_BY_TWO, {"batches": [[replace(SAMPLES[0], advantages=[1e39])]]}),
}


def save_model(folder, tokenizer, family, settings):
    return policy_of(save_uneven_model(folder, tokenizer, family, settings))


def configs(layout, **fields):
    """For torch and for Megatron. Without momentum, Adam's first moment is the last gradient."""
    fields = {"device": "cpu", "max_grad_norm": None, "adam_betas": (0, 0.9), "micro_batch_tokens": 40} | fields
    plain = TrainerConfig(model_server="m", sources={}, **fields)
    return plain, TrainerConfig(model_server="m", sources={}, backend="megatron", megatron=layout, **fields)


def state_of(learner):
    """Each weight and each of its moments."""
    backend = learner.backend
    weights = backend.weights.parameters
    moments = {f"{name}.{part}": t for name, w in weights.items() for part, t in backend.optimizer.state[w].items()}
    return {name: weight.detach() for name, weight in weights.items()}, moments


def assert_each_close(found, expected, tolerance):
    assert found.keys() == expected.keys()
    for name, tensor in expected.items():
        assert (found[name] - tensor).norm() <= tolerance * tensor.norm() + 1e-7, name


def same_metrics(expected, tolerance=1e-4):
    """Micro-batches that differ share other prefixes."""
    apart = dict.fromkeys(("tokens_computed", "flops"), pytest.approx(0, abs=1e30))
    return {name: pytest.approx(value, rel=tolerance, abs=1e-6) for name, value in expected.items()} | apart


@pytest.mark.parametrize("case", [*CASES, *(pytest.param(name, marks=pytest.mark.slow) for name in SLOW_CASES)])
def test_loss_and_gradients_are_those_of_torch_and_each_resumes_the_other(ranks, guesser, tmp_path, case):
    from trainer_server.learner import TorchLearner

    family, settings, layout, fields = (CASES | SLOW_CASES)[case]
    fields = dict(fields)
    batches = fields.pop("batches", [SAMPLES])
    plain, megatron = configs(layout, **fields)
    policy = save_model(tmp_path / "model", guesser, family, settings)
    alone = TorchLearner(plain, policy, None)
    alone.update([SAMPLES], RATE, 0)
    alone.save(tmp_path / "torch")

    ranks.load(megatron, policy, tmp_path / "torch")
    ranks.offload(only_if_large=False)
    assert ranks.update(batches, RATE, 0) == same_metrics(alone.update(batches, RATE, 0))
    ranks.offload(only_if_large=False)
    ranks.save(tmp_path / "megatron")
    resumed = TorchLearner(plain, policy, tmp_path / "megatron")
    (weights, moments), (expected_weights, expected_moments) = state_of(resumed), state_of(alone)
    assert_each_close(moments, expected_moments, 1e-4)
    assert_each_close(weights, expected_weights, 1e-4)
    # All ranks have taken the step, not only those that saved it.
    assert ranks.update([SAMPLES], RATE, 0) == same_metrics(resumed.update([SAMPLES], RATE, 0))


@pytest.mark.parametrize("case", CASES)
def test_weights_come_back_bit_for_bit(ranks, guesser, tmp_path, case):
    import torch
    import transformers
    from safetensors.torch import load_file

    from ng_core.modeling.shared_tensors import open_shared

    family, settings, layout, _ = CASES[case]
    policy = save_model(tmp_path / "model", guesser, family, settings)
    ranks.load(configs(layout, dtype="bfloat16")[1], policy, None)
    ranks.finish(tmp_path / "final")
    ranks.write(tmp_path / "export", Form())
    ranks.share(Form(names="module"), on_gpu=False)

    def assert_same(found, expected, dtype):
        assert found.keys() == expected.keys()
        assert all(found[name].view(torch.uint8).equal(t.to(dtype).view(torch.uint8)) for name, t in expected.items())

    original = load_file(tmp_path / "model/model.safetensors")
    assert_same(load_file(tmp_path / "final/model.safetensors"), original, torch.float32)
    assert_same(load_file(tmp_path / "export/model.safetensors"), original, torch.bfloat16)
    module = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "final")
    shared = open_shared(SharedTensors(**ranks.invitation_to_read()))
    assert_same(shared, {name: value.detach() for name, value in module.named_parameters()}, torch.bfloat16)


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_a_checkpoint_resumes_under_every_other_layout(ranks, guesser, tmp_path, case):
    family, settings, layout, _ = CASES[case]
    policy = save_model(tmp_path / "model", guesser, family, settings)
    ranks.load(configs(layout, adam_betas=(0.9, 0.99))[1], policy, None)
    ranks.update([SAMPLES], RATE, 0)
    ranks.save(tmp_path / "saved")
    # The second step shows the moments that the first one had.
    expected = [ranks.update([SAMPLES], RATE, 0) for _ in range(2)]
    for other in ({}, {"pipeline_parallel": 2}, {"tensor_parallel": 2}):
        ranks.load(configs(other, adam_betas=(0.9, 0.99))[1], policy, tmp_path / "saved")
        assert [ranks.update([SAMPLES], RATE, 0) for _ in range(2)] == list(map(same_metrics, expected))


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_in_bfloat16_steps_below_its_rounding_add_up(ranks, guesser, tmp_path, case):
    from trainer_server.learner import TorchLearner

    family, settings, layout, _ = CASES[case]
    policy = save_model(tmp_path / "model", guesser, family, settings)
    fields = {"clip_low": 1, "clip_high": 100}
    ranks.load(configs(layout, dtype="bfloat16", **fields)[1], policy, None)
    plain = configs(layout, **fields)[0]
    alone = TorchLearner(plain, policy, None)
    before = {name: weight.detach().clone() for name, weight in alone.backend.weights.parameters.items()}
    found, expected = (learner.update([SAMPLES], 1e-5, 0) for learner in (ranks, alone))
    assert found["grad_norm"] == pytest.approx(expected["grad_norm"], rel=0.2)
    ranks.save(tmp_path / "saved")
    weights, _ = state_of(TorchLearner(plain, policy, tmp_path / "saved"))
    name = "model.layers.0.self_attn.q_proj.weight"
    assert (weights[name] - before[name]).abs().median().item() == pytest.approx(1e-5, rel=0.01)
