"""The fast path against a plain pass over one sequence at a time."""

import math
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ng_core.protocol.errors import RunError, UsageError
from tests.support.backends import (
    ARCHITECTURES,
    assert_same_gradient,
    gradients_of,
    plain_copy,
    plain_logprobs,
    random_samples,
)
from trainer_server.backends.base import Form
from trainer_server.backends.common.packing import packs
from trainer_server.data.batching import TrainingSample

EXTRA_TERMS = {"kl_coefficient": 0.3, "entropy_coefficient": 0.1}
CASES = {
    "plain": {},
    "small micro-batches": {"micro_batch_tokens": 40},
    "activation checkpointing": {"activation_checkpointing": True},
    "lora": {"lora": True},
    "kl and entropy": EXTRA_TERMS,
    "all together": {"lora": True, "activation_checkpointing": True, **EXTRA_TERMS},
    "one sequence at a time": {"family": "gpt_oss", "settings": {"num_local_experts": 2, "num_experts_per_tok": 2}},
    **{name: {"family": family, "settings": settings} for name, (family, settings) in ARCHITECTURES.items()},
}


@pytest.mark.parametrize("case", CASES)
def test_gradients_match_a_plain_implementation(learner_of, case):
    import torch

    fields, samples = CASES[case], random_samples()
    learner = learner_of(**fields)
    assert bool(learner.backend.scorer.tree) == (case != "one sequence at a time")
    reference = plain_copy(learner)
    learner.update([samples], 1e-2, 0)  # Away from the reference, and from LoRA's zeros.
    model, layer_calls, differences = plain_copy(learner), [], []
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
    learner.backend.weights.model.model.layers[0].mlp.register_forward_pre_hook(lambda *_: layer_calls.append(1))
    [found], metrics = gradients_of(learner, [samples])
    assert_same_gradient(found, model)
    assert metrics["logprob_abs_diff"] == pytest.approx(sum(differences) / len(differences), rel=1e-3)
    assert metrics["groups_skipped_share"] == pytest.approx(0 if "kl_coefficient" in fields else 1 / 3)
    if case in ("plain", "activation checkpointing"):
        assert len(layer_calls) == (1 if case == "plain" else 2)


def test_activation_checkpointing_brings_no_dropout(learner_of):
    found = []
    for checkpointing in (False, True):
        learner = learner_of("opt", {"ffn_dim": 64, "dropout": 0.5}, activation_checkpointing=checkpointing)
        found += gradients_of(learner, [random_samples()[:3]])[0]
    assert (found[0] - found[1]).norm() / found[0].norm() < 1e-5


def test_lora_on_experts_and_its_mistakes(learner_of, tmp_path):
    from ng_core.modeling.weight_files import check_weights, shapes_in

    learner = learner_of("qwen3_moe", {"num_experts": 2, "num_experts_per_tok": 1}, lora=True)
    learner.write(tmp_path / "export", Form())
    check_weights(tmp_path / "export", shapes_in(tmp_path / "model"), tied_embeddings=False)
    with pytest.raises(UsageError, match=r"no linear layer 'v_prj'. Its experts are fused.*did you mean 'v_proj'"):
        learner_of(lora={"target_modules": ["q_proj", "v_prj"]})
    learner.save(tmp_path / "checkpoint")
    learner.update([random_samples()[:3]], 1e-2, 0)
    learner.finish(tmp_path / "model")
    with pytest.raises(UsageError, match="have changed"):
        learner_of(lora=True, checkpoint=tmp_path / "checkpoint")


@pytest.mark.parametrize("fields", [{"lora": True}, {"kl_coefficient": 0.1}])
def test_a_change_anywhere_in_the_base_refuses_the_checkpoint(learner_of, tmp_path, fields):
    from safetensors.torch import load_file, save_file

    learner_of("llama", {"vocab_size": 200}, **fields).save(tmp_path / "checkpoint")
    learner_of(checkpoint=tmp_path / "checkpoint", **fields)
    file = tmp_path / "model/model.safetensors"
    weights = {name: tensor.clone() for name, tensor in load_file(file).items()}
    weights["model.embed_tokens.weight"][-1] += 1
    save_file(weights, file, {"format": "pt"})
    with pytest.raises(UsageError, match="have changed"):
        learner_of(checkpoint=tmp_path / "checkpoint", **fields)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_the_final_model_keeps_all_that_an_adapter_has_learnt_in_16_bits(learner_of, tmp_path, dtype):
    import transformers

    learner = learner_of(lora=True, dtype=dtype, max_logprob_gap=None)
    learner.update([random_samples()[:3]], 1e-5, 0)
    learner.finish(tmp_path / "final")
    name = "model.layers.0.self_attn.v_proj"
    trained = learner.backend.weights.model.get_submodule(name)
    final = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "final", dtype="auto").get_submodule(name)
    learnt = trained.get_delta_weight("default")
    assert (final.weight - trained.base_layer.weight.float() - learnt).norm() < 0.01 * learnt.norm()


def test_a_model_that_overflows_in_float16_is_refused_by_trainer_and_engine(learner_of, tmp_path):
    from models_servers.transformers_model.engine.fast_paths import paged_runner

    model = learner_of().backend.weights.model
    model.model.layers[0].post_attention_layernorm.weight.data.fill_(5e4)
    model.save_pretrained(tmp_path / "model")
    learner_of(dtype="bfloat16")
    for start in (lambda: learner_of(dtype="float16"), lambda: paged_runner(model.half(), 2, None)):
        with pytest.raises(UsageError, match="overflows in float16; set its dtype to bfloat16"):
            start()


def test_a_later_mini_batch_is_clipped_against_the_steps_starting_weights(learner_of):
    import torch

    learner, samples = learner_of(loss="decoupled_ppo"), random_samples()
    start, moved = plain_copy(learner), []
    learner.backend.optimizer.register_step_post_hook(lambda *_: moved.append(plain_copy(learner)))
    [_, found], _ = gradients_of(learner, [samples[:3], samples[5:8]])
    for sample in samples[5:8]:
        before, advantages = plain_logprobs(start, sample)[0].detach(), torch.tensor(sample.advantages)
        ratio = (plain_logprobs(moved[0], sample)[0] - before).exp()
        weight = (before - torch.tensor(sample.logprobs)).exp().clamp(max=5)
        (-sample.weight * weight * torch.min(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages)).sum().backward()
    assert_same_gradient(found, moved[0])


def test_a_batch_without_advantage_needs_no_backward_pass_but_is_still_compared(learner_of):
    metrics = learner_of().update([[sample for sample in random_samples() if sample.group == 1]], 1e-2, 0)
    assert (metrics["tokens_computed"], metrics["grad_norm"], metrics["logprob_abs_diff"] > 0) == (0, 0, True)


@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_a_non_finite_loss_never_reaches_the_weights(learner_of, poison):
    learner, [first, *rest] = learner_of(), random_samples()
    before = plain_copy(learner).state_dict()
    assert learner.update([[replace(first, advantages=[poison]), *rest]], 1e-2, 0)["updates_skipped"] == 1
    assert all(tensor.equal(before[name]) for name, tensor in learner.backend.weights.model.state_dict().items())
    assert learner.update([rest], 1e-2, 0)["updates_skipped"] == 0


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("lora", [False, True])
def test_an_export_is_the_trained_model_and_a_checkpoint_goes_on_exactly(learner_of, tmp_path, lora, dtype):
    import transformers

    from ng_core.modeling.weight_files import check_weights, shapes_in

    learner, samples = learner_of(lora=lora, dtype=dtype), random_samples()[:3]
    assert learner.backend.scorer.tree
    learner.update([samples], 1e-2, 0)
    learner.write(tmp_path / "export", Form())
    check_weights(tmp_path / "export", shapes_in(tmp_path / "model"), tied_embeddings=False)
    exported = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "export", dtype="float32")
    found, expected = (plain_logprobs(model, samples[2])[0] for model in (exported, plain_copy(learner).float()))
    assert (found - expected).abs().max() < (1e-4 if dtype == "float32" else 0.1)

    learner.offload(only_if_large=False)
    assert not any(
        parameter.grad.untyped_storage().nbytes() for parameter in learner.backend.weights.parameters.values()
    )
    learner.save(tmp_path / "checkpoint")
    resumed = learner_of(lora=lora, dtype=dtype, checkpoint=tmp_path / "checkpoint")
    assert resumed.update([samples], 1e-2, 0) == learner.update([samples], 1e-2, 0)
    assert all(
        value.equal(learner.backend.weights.parameters[name])
        for name, value in resumed.backend.weights.parameters.items()
    )


def test_a_sequence_longer_than_the_heads_rows_reaches_the_objective_whole(learner_of, monkeypatch):
    samples, lengths = random_samples(), []
    [expected], _ = gradients_of(learner_of(entropy_coefficient=0.1), [samples])
    monkeypatch.setattr("trainer_server.backends.common.memory_plan._CPU_ROWS", 32)
    learner, rows = learner_of(entropy_coefficient=0.1), []
    objective = type(learner.objective).__call__

    def spy(self, predicted, targets):
        assert sum(targets.lengths) == len(predicted.logprobs)
        lengths.extend(targets.lengths)
        return objective(self, predicted, targets)

    monkeypatch.setattr(type(learner.objective), "__call__", spy)
    learner.backend.weights.model.lm_head.register_forward_hook(lambda _, __, logits: rows.append(len(logits)))
    [found], _ = gradients_of(learner, [samples])
    assert sorted(lengths) == sorted(len(sample.positions) for sample in samples)
    assert max(rows) == 32
    assert (found - expected).norm() / expected.norm() < 1e-5


def test_running_out_of_memory_shrinks_the_micro_batches_and_changes_no_gradient(learner_of, caplog):
    import torch

    fields, batches = {"loss": "decoupled_ppo"}, [random_samples(), random_samples()]
    expected, expected_metrics = gradients_of(learner_of(**fields), batches)
    learner, limit = learner_of(**fields), 320
    scorer = learner.backend.scorer

    def run_out(module, gradients):
        """In the backward pass, when the later layer has added its gradient already."""
        if gradients[0].shape[1] > limit or not scorer.checkpoints_activations:
            raise torch.OutOfMemoryError

    scorer.model.model.layers[0].mlp.register_full_backward_pre_hook(run_out)
    found, metrics = gradients_of(learner, batches)
    assert (torch.cat(found) - torch.cat(expected)).norm() / torch.cat(expected).norm() < 1e-3
    assert metrics["loss"] == pytest.approx(expected_metrics["loss"], rel=1e-3)
    assert "ran out of memory, and goes on" in caplog.text
    caplog.clear()
    learner.update(batches, 1e-2, 0)
    assert not caplog.text
    limit = 10
    with pytest.raises(RunError, match="ran out of memory with micro-batches of 319 tokens"):
        learner.update(batches, 1e-2, 0)


@pytest.mark.parametrize("size", [1e-5, 1e3])
def test_float16_neither_loses_small_gradients_nor_skips_large_ones(learner_of, tmp_path, size):
    samples = [replace(sample, weight=size * sample.weight) for sample in random_samples()[:3]]
    unclipped = {"clip_low": 1, "clip_high": 1e6}
    [expected], _ = gradients_of(learner_of(**unclipped), [samples])
    learner = learner_of(dtype="float16", **unclipped)
    [found], metrics = gradients_of(learner, [samples])
    assert (found - expected).norm() / expected.norm() < 0.05
    assert metrics["updates_skipped"] == 0
    assert (metrics["loss_scale"] < 2**16) == (size > 1)
    learner.save(tmp_path / "checkpoint")
    resumed = learner_of(dtype="float16", checkpoint=tmp_path / "checkpoint")
    assert resumed.backend.loss_scale == learner.backend.loss_scale


def test_a_gradient_that_no_scale_can_mend_leaves_the_scale_as_it_was(learner_of):
    learner = learner_of(dtype="float16")
    learner.backend.weights.model.model.norm.weight.register_hook(lambda gradient: gradient * math.nan)
    metrics = learner.update([random_samples()[:3]], 1e-2, 0)
    assert (metrics["updates_skipped"], metrics["loss_scale"]) == (1, 2**16)


def test_the_gradient_is_clipped_to_its_norm(learner_of):
    [found], metrics = gradients_of(learner_of(max_grad_norm=0.01), [random_samples()])
    assert found.norm().item() == pytest.approx(0.01, rel=1e-3)
    assert metrics["grad_norm"] > 0.1


def test_a_gap_that_neither_rounding_nor_staleness_explains_is_refused_before_any_weight_moves(learner_of):
    learner = learner_of()
    before = plain_copy(learner)
    exact = [replace(s, logprobs=plain_logprobs(before, s)[0].tolist(), version=7) for s in random_samples()]
    shifted = [replace(sample, logprobs=[value - 0.1 for value in sample.logprobs]) for sample in exact]
    assert "differ from the trainer's by 0.05" in learner.update([shifted], 1e-2, 7)["refusal"]
    assert all(value.equal(before.state_dict()[name]) for name, value in learner.backend.weights.parameters.items())
    assert learner.update([exact], 0, 7)["logprob_abs_diff"] < 1e-4
    assert learner.update([shifted], 0, 8)["logprob_abs_diff"] == pytest.approx(0.1, abs=1e-3)
    assert "refusal" not in learner_of(max_logprob_gap=0.2).update([shifted], 0, 7)


@pytest.mark.parametrize("name", ["mixtral", "qwen3_moe"])
def test_experts_are_exported_as_their_files_have_them_in_any_number_of_files(learner_of, tmp_path, monkeypatch, name):
    import transformers

    from ng_core.modeling.weight_files import check_weights, shapes_in

    monkeypatch.setattr("trainer_server.weight_sync.files._MOST_FILE_BYTES", 50_000)
    learner = learner_of(*ARCHITECTURES[name])
    learner.update([random_samples()[:3]], 1e-2, 0)
    learner.write(tmp_path / "export", Form())
    assert len(list((tmp_path / "export").glob("*.safetensors"))) > 1
    check_weights(tmp_path / "export", shapes_in(tmp_path / "model"), tied_embeddings=True)
    exported = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "export").state_dict()
    assert all(value.equal(exported[name]) for name, value in learner.backend.weights.parameters.items())


def test_an_exported_adapter_loads_in_peft(learner_of, tmp_path):
    import peft
    import transformers

    learner, samples = learner_of(lora={"rank": 4, "alpha": 12}), random_samples()[:3]
    learner.update([samples], 1e-2, 0)
    learner.write(tmp_path / "adapter", Form(adapter=True))
    base = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    loaded = peft.PeftModel.from_pretrained(base, tmp_path / "adapter")
    found, expected = (plain_logprobs(model, samples[2])[0] for model in (loaded, plain_copy(learner)))
    assert (found - expected).abs().max() < 1e-5


@given(st.lists(st.lists(st.integers(0, 2), min_size=2, max_size=8), min_size=1, max_size=8), st.integers(1, 20))
def test_a_pack_holds_each_prefix_once_and_within_its_budget(sequences, budget):
    found = list(packs([TrainingSample(0, ids, [len(ids) - 1], [0], [1], [1]) for ids in sequences], budget))
    assert sorted(sample.ids for pack in found for sample in pack.samples) == sorted(sequences)
    for pack in found:
        prefixes = [tuple(pack.ids[k] for k in range(q + 1) if q < pack.ends[k]) for q in range(len(pack.ids))]
        assert len(set(prefixes)) == len(prefixes)
        assert pack.positions == [len(prefix) - 1 for prefix in prefixes]
        assert [prefixes[at] for [at] in pack.predictors] == [tuple(sample.ids[:-1]) for sample in pack.samples]
        assert len(pack.ids) <= budget or len(pack.branch_starts) == 1
