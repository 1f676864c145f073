"""The update's GPU code, as far as a CPU can run it. FlexAttention has only a forward pass there."""

import random
from dataclasses import replace
from functools import partial

import pytest

from tests.support.backends import ARCHITECTURES, gradients_of, random_samples
from trainer_server.backends.common.memory_plan import Footprint, MemoryPlan
from trainer_server.backends.common.packing import packs
from trainer_server.data.batching import TrainingSample


def random_pack(seed):
    """Sequences that branch off each other anywhere."""
    chance, sequences = random.Random(seed), [[3]]
    for _ in range(chance.randint(1, 12)):
        stem = chance.choice(sequences)[: chance.choice([0, 1, 128, 300, 1000])]
        sequences.append(stem + chance.choices(range(3, 50), k=chance.choice([2, 30, 128, 400])))
    [pack] = packs([TrainingSample(0, ids, [len(ids) - 1], [0], [1], [1]) for ids in sequences[1:]], 10**6)
    return pack


@pytest.mark.parametrize("window", [0, 16, 300])
def test_a_block_mask_shows_each_token_its_ancestors_in_the_window_and_skips_most_else(window):
    import torch

    from trainer_server.backends.common.tree_attention import FlexTree

    def spread(counts, numbers):
        blocks = torch.zeros(numbers.shape[2:], dtype=torch.bool)
        for row, count in enumerate(counts[0, 0]):
            blocks[row, numbers[0, 0, row, :count]] = True
        return blocks.repeat_interleave(128, 0).repeat_interleave(128, 1)

    for seed in range(12):
        pack = random_pack(seed)
        mask, size = FlexTree(pack, {window}, torch.device("cpu")).masks[window], len(pack.ids)
        queries, keys = torch.arange(mask.shape[-1])[:, None], torch.arange(mask.shape[-1])
        partly, fully = (
            spread(mask.kv_num_blocks, mask.kv_indices),
            spread(mask.full_kv_num_blocks, mask.full_kv_indices),
        )
        visible = fully | (partly & mask.mask_mod(0, 0, queries, keys))
        expected, path = torch.eye(len(keys), dtype=torch.bool), []
        for place, position in enumerate(pack.positions):
            path = [*path[:position], place]
            expected[place, path[-window:]] = True
        assert visible.equal(expected)
        assert size < 1500 or (partly | fully).float().mean() < 0.45


@pytest.mark.kernels
@pytest.mark.timeout(900)
def test_flex_attention_gives_the_plain_paths_logprobs(learner_of):
    import torch

    from trainer_server.backends.common.micro_batch import MicroBatch
    from trainer_server.backends.common.tree_attention import FlexTree, PlainTree

    family, settings = ARCHITECTURES["gemma2"]
    scorer, found = learner_of(family, settings | {"head_dim": 16}).backend.scorer, {}
    batches = [MicroBatch(random_pack(seed), torch.device("cpu"), 512) for seed in range(3)]
    for scorer.tree in (PlainTree, FlexTree):
        with torch.no_grad():
            scores = [scorer.logprobs(scorer(batch), part, False)[0] for batch in batches for part in batch.stretches]
        found[scorer.tree] = torch.cat(scores)
    assert torch.allclose(found[FlexTree], found[PlainTree], atol=1e-4)


@pytest.mark.kernels
@pytest.mark.timeout(900)
def test_flex_attention_in_traced_layers_gives_the_plain_gradient_from_one_graph(learner_of, monkeypatch):
    """The graphs are a GPU's, and torch's reference code runs them in the place of the generated kernels."""
    import torch

    from ng_core.modeling.compiling import compiled_when_called
    from trainer_server.backends.common import probes, tree_attention
    from trainer_server.backends.common.tree_attention import FlexTree
    from trainer_server.backends.torch.language_model import fast_paths

    monkeypatch.setattr("torch.nn.attention.flex_attention._validate_device", lambda *_: None)
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager"))
    monkeypatch.setattr(tree_attention, "_compiled_flex_attention", compiled_when_called(tree_attention.flex_attention))
    torch.compiler.reset()
    learner, plain = (learner_of(*ARCHITECTURES["gemma2"], micro_batch_tokens=400) for _ in range(2))
    scorer, cpu = learner.backend.scorer, torch.device("cpu")
    probes.try_flex_attention(scorer, cpu)
    fast_paths.try_compiling(scorer, cpu, 1)
    assert (scorer.tree, scorer.is_compiled) == (FlexTree, True)
    samples = [replace(sample, temperatures=[1] * len(sample.positions)) for sample in random_samples()]
    with torch.compiler.set_stance("fail_on_recompile"):
        [found], _ = gradients_of(learner, [samples])
    [expected], _ = gradients_of(plain, [samples])
    assert (found - expected).norm() / expected.norm() < 1e-4


@pytest.mark.kernels
def test_where_flex_attention_fails_its_check_the_plain_path_stays(learner_of, caplog):
    import torch

    from trainer_server.backends.common import probes
    from trainer_server.backends.common.tree_attention import PlainTree

    torch.compiler.reset()
    scorer = learner_of().backend.scorer
    probes.try_flex_attention(scorer, torch.device("cpu"))
    assert scorer.tree is PlainTree
    assert "does without FlexAttention" in caplog.text and "backward" in caplog.text


@pytest.mark.kernels
@pytest.mark.timeout(900)
def test_compiled_layers_give_the_plain_gradient(learner_of):
    fields, samples = {"activation_checkpointing": True, "lora": True}, random_samples()[:3]
    learner = learner_of("qwen3", compile=True, **fields)
    assert learner.backend.scorer.is_compiled
    [found], [expected] = (gradients_of(each, [samples])[0] for each in (learner, learner_of("qwen3", **fields)))
    assert (found - expected).norm() / expected.norm() < 1e-4


def test_the_plan_follows_the_free_memory():
    import transformers

    sizes = {"hidden_size": 2560, "intermediate_size": 9728, "num_hidden_layers": 36, "num_attention_heads": 32}
    footprint = Footprint.of(transformers.Qwen3Config(**sizes), 2)
    roomy, tight = (MemoryPlan.within(gigabytes * 10**9, footprint, 742, None) for gigabytes in (60, 12))
    assert (roomy.checkpointing, tight.checkpointing) == (False, True)
    assert roomy.tokens * footprint.layers * footprint.activations + roomy.rows * footprint.row_of_logits < 60e9
    assert roomy.rows > tight.rows and min(roomy.tokens, tight.tokens) >= 4096
    assert MemoryPlan.within(60 * 10**9, footprint, 30_000, None).checkpointing
    assert MemoryPlan.within(12 * 10**9, footprint, 742, False).tokens < 4096
