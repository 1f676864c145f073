"""Megatron on a GPU, without the stand-ins that it needs on a CPU."""

import contextlib

import pytest

from tests.support.backends import ARCHITECTURES, policy_of, random_samples, save_uneven_model
from trainer_server.config import TrainerConfig
from trainer_server.distributed.ranks import Ranks

pytestmark = pytest.mark.gpu


def test_it_takes_the_steps_of_the_cpu_also_after_a_turn_on_the_host(guesser, tmp_path):
    import torch

    from trainer_server.learner import TorchLearner

    family, settings = ARCHITECTURES["qwen3_moe"]
    policy = policy_of(save_uneven_model(tmp_path, guesser, family, settings | {"head_dim": 32}))
    fields = {"model_server": "m", "sources": {}, "dtype": "float32", "clip_low": 1, "clip_high": 99}
    on_cpu = TorchLearner(TrainerConfig(device="cpu", **fields), policy, None)
    count = min(2, torch.cuda.device_count())
    layout = {"tensor_parallel": count, "expert_parallel": count}
    config = TrainerConfig(backend="megatron", megatron=layout, ranks=count, **fields)
    with contextlib.closing(Ranks(config)) as ranks:
        ranks.gather()
        ranks.load(config, policy, None)
        for _ in range(2):
            ranks.offload(only_if_large=False)
            found, expected = (learner.update([random_samples()], 1e-3, 0) for learner in (ranks, on_cpu))
            assert found["grad_norm"] == pytest.approx(expected["grad_norm"], rel=1e-2)
