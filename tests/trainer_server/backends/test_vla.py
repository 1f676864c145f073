"""The back end for vision-language-action models: what it trains, what it writes, and that ranks agree with one."""

import asyncio
import contextlib
import subprocess
from pathlib import Path

import numpy
import pytest
import torch
from safetensors.torch import load_file

from models_servers.tokens.engine import Weights
from models_servers.vla_model.sampler import Sampler
from ng_core.modeling.vla.loading import load_policy
from ng_core.protocol.errors import MeshError, UsageError
from tests.support.project import REPOSITORY
from tests.support.vla import (
    FAMILIES,
    FLOWS,
    actions_in_own_library,
    blueprint_of,
    chance_for,
    observations,
    report_of,
    seen_by,
    transitions,
)
from trainer_server.backends.base import Form
from trainer_server.config import TrainerConfig
from trainer_server.distributed.ranks import Ranks
from trainer_server.learner import TorchLearner

pytestmark = pytest.mark.robots
WAYS = {"as it likes": {}, "all": {"vla": {"trains": "all"}}, "lora": {"lora": {"rank": 2}}}
RATE = 1e-3


def trainer(**fields):
    defaults = {"model_server": "m", "sources": {}, "embodied": {}, "vla": {}, "device": "cpu", "advantage": "gae"}
    return TrainerConfig(**defaults | fields)


@pytest.fixture
def load(vla_checkpoint):
    def load(family, dtype=torch.float32, **fields):
        return load_policy(blueprint_of(family, **{"model_name": vla_checkpoint(family)} | fields), dtype)

    return load


def sampler_of(policy, **options):
    defaults = {"weights": None, "device": "cpu", "dtype": "float32", "max_batch_size": 8, "threads": None}
    return Sampler(policy.blueprint, **defaults | options)


def push(sampler, folder):
    asyncio.run(sampler.load(Weights(1, "", str(folder), [])))


@torch.no_grad()
def logprobs_of(policy, table):
    chosen = {name: torch.tensor(array) for name, array in table.items() if name != "instruction"}
    return policy.evaluate(seen_by(policy, table), chosen).logprobs.numpy()


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("family", FAMILIES)
def test_an_update_reaches_the_sampler_a_resumed_run_and_the_final_model(load, tmp_path, family, way):
    policy = load(family)
    batches = transitions(policy)
    table = batches[0].table
    config = trainer(**WAYS[way], max_logprob_gap=None)
    learner = TorchLearner(config, report_of(policy), None)
    first = learner.update(batches, 1e-4, 0)
    assert first["logprob_abs_diff"] < 1e-5
    assert (first["environment_steps"], first["updates_skipped"], first["value_loss"]) == (9, 0, 1)
    trained = logprobs_of(learner.backend.weights.policy, table)
    assert (trained - table["logprob"])[:4].sum((1, 2)) @ table["advantage"][:4] > 1e-3

    learner.write(tmp_path / "push", Form())
    learner.save(tmp_path / "saved")
    learner.finish(tmp_path / "final")
    names = [name for name in load_file(tmp_path / "push/model.safetensors") if not name.startswith("heads.")]
    assert all(".lora_" in name for name in names) == (way == "lora")
    assert any("vision" in name for name in names) == (way == "all" or family not in FLOWS)
    sampler = sampler_of(policy)
    push(sampler, tmp_path / "push")
    final = load(family, model_name=str(tmp_path / "final"))
    for other in (sampler._policy, sampler_of(policy, weights=tmp_path / "saved")._policy, final):
        assert logprobs_of(other, table) == pytest.approx(trained, abs=1e-4)
    if family in FLOWS:
        chance = chance_for(final, 5)
        theirs = next(actions_in_own_library(family, tmp_path / "final", table, chance["start"]))
        assert final.act(seen_by(final, table), chance, False)["action"][0].numpy() == pytest.approx(theirs, abs=1e-4)

    resumed = TorchLearner(config, report_of(policy), tmp_path / "saved")
    for _ in range(2):
        assert resumed.update(batches, RATE, 1) == pytest.approx(learner.update(batches, RATE, 1), rel=1e-4)


@pytest.mark.parametrize("ratio", ["chunk", "action", "token"])
def test_the_loss_has_a_ratio_for_each_chunk_action_or_token(load, ratio):
    policy = load(FAMILIES[-1])
    [batch] = transitions(policy)
    shift = numpy.random.default_rng(0).normal(0, 0.15, (5, 2, 3)).astype("float32")
    batch.table["logprob"] -= shift
    config = trainer(advantage="grpo", vla={"ratio": ratio, "micro_batch_size": 2}, max_logprob_gap=None)
    found = TorchLearner(config, report_of(policy), None).update([batch], 0, 0)
    losses = []
    for played, steps, advantage in zip(shift, batch.table["steps"], batch.table["advantage"], strict=True):
        played = played[:steps]
        for each in numpy.exp({"chunk": [played.sum()], "action": played.sum(1), "token": played.ravel()}[ratio]):
            losses.append(-min(each * advantage, each.clip(1 - config.clip_low, 1 + config.clip_high) * advantage))
    assert found["loss"] == pytest.approx(numpy.mean(losses), abs=1e-4)


def test_a_sampler_with_other_weights_stops_the_update(load):
    policy = load(FLOWS[0])
    [batch] = transitions(policy)
    batch.table["logprob"] -= 1
    assert (
        "differ from the trainer's by 1"
        in TorchLearner(trainer(), report_of(policy), None).update([batch], 1, 0)["refusal"]
    )


def test_flow_noise_learns_its_noise(load):
    policy = load(FLOWS[0], flow={"method": "noise", "steps": 3})
    batches = transitions(policy)
    config = trainer(entropy_coefficient=100, vla={"head_learning_rate": 0.01}, max_logprob_gap=None)
    learner = TorchLearner(config, report_of(policy), None)
    before, after = (learner.update(batches, 1e-9, 0)["entropy"] for _ in range(2))
    assert after > before + 0.01


@pytest.mark.parametrize("family", FAMILIES)
def test_in_bfloat16_the_two_sides_differ_only_by_rounding(load, family):
    policy = load(family, torch.bfloat16)
    learner = TorchLearner(trainer(dtype="bfloat16"), report_of(policy), None)
    update = learner.update(transitions(policy), RATE, 0)
    assert update["logprob_abs_diff"] < 0.05
    assert update["grad_norm"] > 0
    assert {tensor.dtype for tensor in learner.backend.weights.parameters.values()} == {torch.float32}


def test_a_push_of_other_tensors_puts_the_models_own_back_and_a_bad_one_changes_nothing(load, tmp_path):
    policy = load(FLOWS[0])
    batches = transitions(policy)
    table = batches[0].table
    sampler = sampler_of(policy)
    for way, rate in (("all", RATE), ("lora", 0)):
        learner = TorchLearner(trainer(**WAYS[way]), report_of(policy), None)
        learner.update(batches, rate, 0)
        learner.save(tmp_path / way)
        push(sampler, tmp_path / way)
    with pytest.raises(MeshError, match="no checkpoint of a run on a vla_model"):
        push(sampler, policy.folder)
    assert logprobs_of(sampler._policy, table) == pytest.approx(table["logprob"], abs=1e-5)
    with pytest.raises(UsageError, match=r"lora and vla\.trains must stay as they were"):
        TorchLearner(trainer(), report_of(policy), tmp_path / "all")
    with pytest.raises(UsageError, match="Name it in `weights`"):
        load(FLOWS[0], model_name=str(tmp_path / "all"))


def test_trained_tensors_go_only_on_top_of_what_they_were_trained_on(load, tmp_path):
    policy = load(FLOWS[0])
    for way in ("as it likes", "all"):
        learner = TorchLearner(trainer(**WAYS[way]), report_of(policy), None)
        learner.update(transitions(policy), 0.01, 0)
        learner.save(tmp_path / way)
    learner.finish(tmp_path / "final")
    sampler_of(policy, weights=tmp_path / "as it likes", dtype="bfloat16")
    with pytest.raises(UsageError, match="on a model with other untrained weights"):
        sampler_of(load(FLOWS[0], model_name=str(tmp_path / "final")), weights=tmp_path / "as it likes")
    if FLOWS[0] == "pi0":
        scaled = load("pi0", statistics={"actions_mean": [0, 0, 0], "actions_std": [1, 1, 1]})
        with pytest.raises(UsageError, match="other action statistics"):
            sampler_of(scaled, weights=tmp_path / "all")


def test_waiting_rollouts_share_a_pass_and_get_what_they_would_alone(load):
    sampler = sampler_of(load(FLOWS[0]))
    passes = []
    sampler._policy.heads["value"].register_forward_hook(lambda _, __, values: passes.append(len(values)))

    def act(count, seed, text="go", greedy=False):
        arrays = observations(count, seed) | {"instruction": numpy.frombuffer(text.encode(), "uint8")}
        return sampler.act(arrays, seed, greedy)

    async def main():
        serving = asyncio.create_task(sampler.serve_forever())
        calls = [(3, 1), (1, 2, "go", True), (4, 3, "go far away"), (1, 4, "see <image>"), (10, 5)]
        together = await asyncio.gather(*(act(*call) for call in calls), return_exceptions=True)
        assert passes == [7, 1, 8, 2]
        assert "would take for one of its own tokens" in together.pop(3).message
        for reply, call in zip(together, calls[:3], strict=False):
            assert reply["action"] == pytest.approx((await act(*call))["action"], abs=1e-4)
        await sampler.sleep()
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(act(1, 1), 0.2)
        serving.cancel()

    asyncio.run(main())


@pytest.fixture(scope="module")
def ranks():
    with contextlib.closing(Ranks(trainer(ranks=2))) as ranks:
        ranks.gather()
        yield ranks


@pytest.mark.slow
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("family", FAMILIES)
def test_two_ranks_train_as_one_process_does(load, ranks, tmp_path, family, way):
    policy = load(family, **({"flow": {"method": "noise", "steps": 2}} if way == "all" and family in FLOWS else {}))
    [batch] = transitions(policy)
    # In the second, one rank has no row.
    batches = [batch, type(batch)(batch.table, numpy.array([0, 2]))]
    vla = WAYS[way].get("vla", {}) | {"micro_batch_size": 2, "ratio": "action"}
    config = trainer(**WAYS[way] | {"vla": vla}, loss="decoupled_ppo", max_logprob_gap=None)
    alone = TorchLearner(config, report_of(policy), None)
    ranks.load(config, report_of(policy), None)
    assert ranks.update(batches, 1e-5, 0) == pytest.approx(alone.update(batches, 1e-5, 0), rel=1e-3, abs=1e-5)
    ranks.offload(only_if_large=False)
    ranks.save(tmp_path / "saved")
    ranks.finish(tmp_path / "final")
    expected = logprobs_of(alone.backend.weights.policy, batch.table)
    final = load(family, model_name=str(tmp_path / "final"), flow=policy.blueprint.flow)
    assert logprobs_of(final, batch.table) == pytest.approx(expected, abs=1e-3)
    resumed = TorchLearner(config, report_of(policy), tmp_path / "saved")
    assert resumed.update(batches, 1e-5, 0) == pytest.approx(ranks.update(batches, 1e-5, 0), rel=1e-3, abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_two_ranks_train_in_bfloat16(load, ranks, family):
    policy = load(family, torch.bfloat16)
    ranks.load(trainer(dtype="bfloat16"), report_of(policy), None)
    update = ranks.update(transitions(policy), RATE, 0)
    assert update["logprob_abs_diff"] < 0.05
    assert update["grad_norm"] > 0


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.skipif("smolvla" in FAMILIES, reason="this is LeRobot's interpreter")
def test_all_of_that_holds_for_smolvla():
    from tests.support.catalogues import interpreter_with, python_312

    files = [Path(__file__), REPOSITORY / "tests/ng_core/modeling/vla/test_policies.py"]
    files.append(REPOSITORY / "tests/trainer_server/test_demonstrations.py")
    command = [interpreter_with("lerobot", base=python_312), "-m", "pytest", "-q", "-m", "robots", *files]
    subprocess.run(command, cwd=REPOSITORY, check=True)
