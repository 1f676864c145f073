"""FSDP2 on gloo, against one process."""

import contextlib
import re
import shutil
from dataclasses import replace

import psutil
import pytest

from ng_core.protocol.weights import SharedTensors
from tests.support.backends import policy_of, random_pairs, random_samples, save_random_model
from tests.support.project import alive, wait_for
from tests.support.training import start_training, step_rows, write_task
from trainer_server.backends.base import Form
from trainer_server.config import TrainerConfig
from trainer_server.distributed.ranks import Ranks

pytestmark = pytest.mark.training
SAMPLES = random_samples()
# Halves of these sizes differ.
ODD = {"vocab_size": 51, "intermediate_size": 63}
HEAD_ALONE = {"lora": {"target_modules": ["lm_head"]}, "settings": {"tie_word_embeddings": False}}
CASES = {
    "as many micro-batches each": {"micro_batch_tokens": 400},
    "an odd number of micro-batches": {"micro_batch_tokens": 40, "mini": [SAMPLES[:7]], "family": "qwen2"},
    "nothing for one rank": {"max_grad_norm": 0.01},
    "nothing for either": {"mini": [SAMPLES[3:5]]},
    "a reference model": {"kl_coefficient": 0.3, "entropy_coefficient": 0.1, "micro_batch_tokens": 40},
    "lora": {"lora": {"rank": 3}, "kl_coefficient": 0.3, "activation_checkpointing": True, "micro_batch_tokens": 40},
    "lora on the head alone": HEAD_ALONE | {"kl_coefficient": 0.3, "micro_batch_tokens": 400},
    "two mini-batches": {"loss": "decoupled_ppo", "mini": [SAMPLES[:3], SAMPLES[5:8]], "micro_batch_tokens": 40},
    "a critic": {"advantage": "gae", "micro_batch_tokens": 40},
    "preference pairs": {"loss": "dpo", "mini": [random_pairs()], "micro_batch_tokens": 1},
    "a sliding window": {"family": "mistral", "settings": {"sliding_window": 16}},
    "one sequence at a time": {"family": "bloom"},
    "one loss is not finite": {
        "micro_batch_tokens": 40,
        "mini": [[replace(SAMPLES[0], advantages=[1e39]), SAMPLES[5]]],
    },
}


@pytest.fixture(scope="module")
def ranks():
    with contextlib.closing(Ranks(TrainerConfig(model_server="m", sources={}, ranks=2))) as ranks:
        ranks.gather()
        yield ranks


def distance(found, expected):
    import torch

    found, expected = (torch.cat([tensor.flatten().float() for tensor in tensors]) for tensors in (found, expected))
    return ((found - expected).norm() / (expected.norm() + 1e-30)).item()


def assert_exports_agree(ranks, learner, folder, tolerance):
    from safetensors.torch import load_file

    from ng_core.modeling.shared_tensors import open_shared

    expected = dict(learner.backend.export(Form()))
    ranks.share(Form(), on_gpu=False)
    ranks.write(folder / "export", Form())
    shared = open_shared(SharedTensors(**ranks.invitation_to_read()))
    for found in (shared, load_file(folder / "export/model.safetensors")):
        assert found.keys() == expected.keys()
        assert distance(map(found.get, expected), expected.values()) < tolerance


def assert_ranks_match_one_process(ranks, guesser, folder, fields, tolerance):
    """One process takes a step. Two ranks resume that and take the next, and one process resumes them in turn."""
    from safetensors.torch import load_file

    from trainer_server.learner import TorchLearner

    fields = {"device": "cpu", "max_grad_norm": None, "micro_batch_tokens": 4096} | fields
    batches, family, settings = fields.pop("mini", [SAMPLES]), fields.pop("family", "llama"), fields.pop("settings", {})
    model = policy_of(save_random_model(folder / "model", guesser, family, ODD | settings))
    # Without momentum, Adam's first moment is the last gradient. With a small rate, rounding moves no weight far.
    config, rate = TrainerConfig(model_server="m", sources={}, adam_betas=(0, 0.9), **fields), 1e-3
    alone = TorchLearner(config, model, None)
    alone.update([SAMPLES], rate, 0)
    alone.save(folder / "one")
    ranks.load(config, model, folder / "one")
    ranks.offload(only_if_large=False)
    assert ranks.update(batches, rate, 0) == pytest.approx(alone.update(batches, rate, 0), rel=10 * tolerance, abs=1e-5)
    ranks.offload(only_if_large=False)
    ranks.save(folder / "two")
    assert len(list((folder / "two/optimizer").glob("*.safetensors"))) == 2

    resumed = TorchLearner(config, model, folder / "two")
    for name in ("exp_avg", "exp_avg_sq", "step"):
        moments = ([state[name] for state in each.backend.optimizer.state.values()] for each in (resumed, alone))
        assert distance(*moments) < tolerance, name
    assert (
        distance(resumed.backend.weights.parameters.values(), alone.backend.weights.parameters.values())
        < tolerance / 10
    )
    ranks.finish(folder / "final")
    resumed.finish(folder / "expected")
    found, expected = (load_file(folder / name / "model.safetensors") for name in ("final", "expected"))
    assert found.keys() == expected.keys()
    assert distance(map(found.get, expected), expected.values()) < tolerance / 100
    assert (folder / "final/config.json").read_text() == (folder / "expected/config.json").read_text()
    assert_exports_agree(ranks, resumed, folder, tolerance / 100)
    ranks.load(config, model, folder / "two")
    assert ranks.update([SAMPLES], rate, 0) == pytest.approx(
        resumed.update([SAMPLES], rate, 0), rel=10 * tolerance, abs=1e-5
    )


@pytest.mark.parametrize("case", CASES)
def test_two_ranks_give_the_gradients_of_one_process_and_each_resumes_the_other(ranks, guesser, tmp_path, case):
    assert_ranks_match_one_process(ranks, guesser, tmp_path, CASES[case], 1e-4)


@pytest.mark.parametrize("lora", [False, True])
def test_in_bfloat16_they_agree_within_its_rounding(ranks, guesser, tmp_path, lora):
    fields = {"dtype": "bfloat16", "lora": lora, "micro_batch_tokens": 400, "clip_low": 1, "clip_high": 100}
    assert_ranks_match_one_process(ranks, guesser, tmp_path, fields, 0.2)


def test_by_default_a_step_that_fits_one_micro_batch_is_still_shared_out(ranks, guesser, tmp_path):
    policy, tokens = policy_of(save_random_model(tmp_path, guesser)), []
    for size in (4096, "auto"):
        ranks.load(TrainerConfig(model_server="m", sources={}, device="cpu", micro_batch_tokens=size), policy, None)
        tokens.append(ranks.update([SAMPLES], 0, 0)["tokens_computed"])
    # The prompt that two micro-batches share is computed in each.
    assert tokens[1] == tokens[0] + 13


def test_ranks_resume_the_distributed_checkpoint_of_format_1(ranks, guesser, tmp_path):
    from safetensors.torch import load_file
    from torch.distributed import checkpoint

    from trainer_server.learner import TorchLearner

    config = TrainerConfig(model_server="m", sources={}, device="cpu")
    policy = policy_of(save_random_model(tmp_path / "model", guesser, "llama", ODD))
    ranks.load(config, policy, None)
    ranks.update([SAMPLES], 1e-3, 0)
    ranks.save(tmp_path / "old")
    expected = load_file(tmp_path / "old/optimizer/rank_00001.safetensors")
    optimizer = TorchLearner(config, policy, tmp_path / "old").backend.optimizer
    [group] = optimizer.param_groups
    state = {name: optimizer.state[value] for name, value in zip(group["param_names"], group["params"], strict=True)}
    shutil.rmtree(tmp_path / "old/optimizer")
    with pytest.warns(UserWarning, match="single process"):
        checkpoint.save(state, checkpoint_id=tmp_path / "old/optimizer")

    ranks.load(config, policy, tmp_path / "old")
    ranks.save(tmp_path / "new")
    found = load_file(tmp_path / "new/optimizer/rank_00001.safetensors")
    assert all(found[name].equal(tensor) for name, tensor in expected.items())


LOSS = """
    import os

    def loss(logprobs, start, sampler, advantages):
        if os.environ["RANK"] == "1" and os.path.exists("fail"):
            raise ValueError("a bug on one rank")
        return -advantages * logprobs
"""


def ranks_under(*commands):
    found = []
    for process in (process for command in commands for process in command.descendants()):
        with contextlib.suppress(psutil.Error):
            found += [process] if "trainer_server.distributed.rank" in process.cmdline() else []
    return found


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_two_nodes_resume_after_a_rank_dies_and_end_when_one_fails(project, guesser):
    project.write("mine.py", LOSS)
    fields = {"nodes": 2, "collocated": True, "loss": "mine.py:loss", "micro_batch_tokens": 8}
    write_task(project, guesser, max_steps=10**6, save_every=2, **fields)
    project.env["GLOO_SOCKET_IFNAME"] = "lo"
    training = start_training(project)
    command = wait_for(lambda: re.search(r"joins with: (.*) NUMBER", training.stderr), 120)[1]
    node = project.start(*command.split(), "1")
    wait_for(lambda: len(step_rows(project)) > 2 or training.process.poll() is not None, 240)
    first = [ours, theirs] = ranks_under(training, node)
    ours.suspend()
    theirs.kill()
    wait_for(lambda: not alive(first))
    reached = len(step_rows(project))
    wait_for(lambda: len(step_rows(project)) > reached or training.process.poll() is not None, 240)
    second = ranks_under(training, node)
    (project.folder / "fail").touch()
    output = training.ends_with(1).stderr
    assert "resuming from run/checkpoints/step_" in output
    assert "error: rank 1: ValueError: a bug on one rank" in output
    wait_for(lambda: not alive(second))
    rows = step_rows(project)
    assert [row["step"] for row in rows] == list(range(1, len(rows) + 1))
    assert all(row["logprob_abs_diff"] < 1e-4 for row in rows)
    assert rows[0]["grad_norm"] > 0


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_a_run_resumes_after_a_rank_freezes(project, guesser):
    write_task(project, guesser, max_steps=10**6, save_every=2, ranks=2)
    training = start_training(project)
    wait_for(lambda: len(step_rows(project)) > 2 or training.process.poll() is not None, 240)
    ranks = ranks_under(training)
    ranks[1].suspend()
    wait_for(lambda: not alive(ranks), 120)
    reached = len(step_rows(project))
    wait_for(lambda: len(step_rows(project)) > reached or training.process.poll() is not None, 240)
    assert "no sign of life for 45 s" in training.stderr
    steps = [row["step"] for row in step_rows(project)]
    assert steps == list(range(1, len(steps) + 1)) and len(steps) > reached
