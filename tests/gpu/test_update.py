"""The update on a GPU, against the CPU's."""

import pytest

from tests.support.backends import ARCHITECTURES, gradients_of, policy_of, random_samples, save_random_model
from trainer_server.config import TrainerConfig

pytestmark = pytest.mark.gpu


def test_flex_attention_gives_the_cpus_gradient_also_after_a_turn_on_the_host(guesser, tmp_path):
    import torch

    from trainer_server.backends.common.tree_attention import FlexTree
    from trainer_server.learner import TorchLearner

    family, settings = ARCHITECTURES["gemma2"]
    policy = policy_of(save_random_model(tmp_path, guesser, family, settings | {"head_dim": 32}))
    fields = {"model_server": "m", "sources": {}, "dtype": "float32", "compile": False, "clip_low": 1, "clip_high": 99}
    on_cpu, on_gpu = (TorchLearner(TrainerConfig(device=name, **fields), policy, None) for name in ("cpu", "cuda"))
    assert on_gpu.backend.scorer.tree is FlexTree
    before = torch.cuda.memory_allocated()
    on_gpu.offload(only_if_large=False)
    assert torch.cuda.memory_allocated() < before
    [expected], [found] = (gradients_of(learner, [random_samples()])[0] for learner in (on_cpu, on_gpu))
    assert (found.cpu() - expected).norm() / expected.norm() < 1e-2
