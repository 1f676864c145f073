"""The Tinker back end through the real SDK: its updates against the torch back end's, its faults and its storage."""

import math
import random
import shutil
from dataclasses import replace

import pytest

from ng_core.protocol.errors import MeshError, RunError, UsageError
from tests.support.backends import policy_of
from tests.support.tinker import KEY, ON_SKYRL, SERVICES
from tests.support.tinker.proxy import DROP, FaultyProxy
from trainer_server.backends.tinker.config import TinkerSettings
from trainer_server.config import TrainerConfig
from trainer_server.data.batching import TrainingSample
from trainer_server.storage.run_folder import RunFolder

pytestmark = pytest.mark.tinker
on_each_service = pytest.mark.parametrize("tinker_service", SERVICES, indirect=True)
RATE = 2e-3


def samples(seed=0):
    """Sequences of several lengths and turns, with advantages of both signs, and a group without any."""
    chance = random.Random(seed)
    found = []
    for number, length in enumerate([7, 12, 9, 15, 8, 11]):
        ids = chance.choices(range(12), k=length)
        positions = [2, 3, *range(5, length - number % 2)]
        advantages = [0 if number >= 4 else (-1) ** number * chance.uniform(0.5, 1)] * len(positions)
        sampler = [chance.uniform(-9, -3) for _ in positions]
        found.append(TrainingSample(number // 2, ids, positions, sampler, [1] * len(positions), advantages, 0.03))
    return found


def pairs():
    return [replace(one, advantages=[(-1) ** n] * len(one.positions)) for n, one in enumerate(samples())]


def config_of(**fields):
    return TrainerConfig(model_server="m", sources={}, **{"lora": {"rank": 8}, "max_grad_norm": None} | fields)


@pytest.fixture
def on_tinker(project):
    def make(service, checkpoint=None, tinker=None, **fields):
        from trainer_server.backends.tinker.learner import TinkerLearner

        settings = TinkerSettings(
            **{"base_url": service.url, "api_key": KEY, "dialect": service.dialect} | (tinker or {})
        )
        config = config_of(backend="tinker", tinker=settings, **{"output_dir": "run"} | fields)
        return TinkerLearner(config, policy_of(service.model, abilities={"tinker_model": service.model}), checkpoint)

    return make


def on_torch(service, like, **fields):
    """With the same first adapter as a learner on Tinker."""
    from trainer_server.learner import TorchLearner

    learner = TorchLearner(config_of(device="cpu", **fields), policy_of(service.model), None)
    adapter = service.adapter(like.reference())
    for name, tensor in learner.backend.weights.adapter_tensors():
        tensor.copy_(adapter[name])
    return learner


def logprobs_of(learner):
    return [logprob for some in learner.backend.measure(samples(), "logprobs").values() for logprob in some]


def assert_same_update(tinker, torch, mini_batches):
    before = logprobs_of(tinker)
    ours, theirs = (learner.update(mini_batches, RATE, 0) for learner in (tinker, torch))
    # Tinker's entropy is an estimate, and the torch back end computes shared prefixes once.
    for name in theirs.keys() - {"entropy", "tokens_computed", "flops"}:
        assert ours[name] == pytest.approx(theirs[name], rel=1e-3, abs=1e-5), name
    after = logprobs_of(tinker)
    assert math.dist(after, logprobs_of(torch)) < 0.01 * math.dist(after, before)


@on_each_service
def test_an_update_is_that_of_the_torch_back_end(tinker_service, on_tinker):
    learner = on_tinker(tinker_service, loss="cispo")
    assert_same_update(learner, on_torch(tinker_service, learner, loss="cispo"), [samples()])


@pytest.mark.parametrize(
    "fields",
    [
        {"loss": "ppo", "kl_coefficient": 0.5, "max_grad_norm": 0.1, "weight_decay": 1, "adam_betas": (0.5, 0.6)},
        {"loss": "decoupled_ppo"},
        {"loss": "gspo"},
        {"loss": "own.py:loss"},
        {"loss": "sft"},
        {"loss": "dpo"},
    ],
    ids=lambda fields: fields["loss"],
)
def test_every_objective(fake_tinker, on_tinker, project, fields):
    project.write("own.py", "def loss(logprobs, start, sampler, advantages): return (logprobs - start - 1) ** 2")
    learner = on_tinker(fake_tinker, **fields)
    twin = on_torch(fake_tinker, learner, **fields)
    for _ in range(2):
        assert_same_update(learner, twin, [pairs()] if fields["loss"] == "dpo" else [samples(), samples(1)])
    assert learner.evaluate(pairs()) == {
        name: pytest.approx(total, rel=1e-2) for name, total in twin.evaluate(pairs()).items()
    }


def test_a_step_without_advantages_moves_the_weights_as_adam_does(fake_tinker, on_tinker):
    learner = on_tinker(fake_tinker)
    twin = on_torch(fake_tinker, learner)
    assert_same_update(learner, twin, [samples()])
    assert_same_update(learner, twin, [samples()[4:]])


@on_each_service
def test_a_retry_never_applies_a_gradient_twice(tinker_service, on_tinker):
    """The service has taken each call by the time that its reply is lost."""
    faults = {"forward_backward": [DROP, 502, 429], "optim_step": [DROP, 429, 500], "retrieve_future": [503]}
    with FaultyProxy(tinker_service.url, **faults) as proxy:
        troubled = on_tinker(tinker_service, tinker={"base_url": proxy.url}, loss="cispo")
        calm = on_tinker(tinker_service, loss="cispo")
        # Adam hides a doubled gradient, but its norm does not.
        assert troubled.update([samples()], RATE, 0) == pytest.approx(calm.update([samples()], RATE, 0), rel=1e-5)
        assert logprobs_of(troubled) == pytest.approx(logprobs_of(calm), abs=1e-5)
        assert proxy.spoilt["optim_step"] == 3 and proxy.spoilt["forward_backward"] >= 6


@on_each_service
def test_a_checkpoint_brings_back_the_weights_and_the_optimizer(tinker_service, on_tinker, tmp_path):
    first = on_tinker(tinker_service, loss="cispo")
    first.update([samples()], RATE, 0)
    first.save(tmp_path)
    resumed = on_tinker(tinker_service, tmp_path, loss="cispo", seed=5)
    for learner in (first, resumed):
        learner.update([samples(1)], RATE, 1)
    assert logprobs_of(resumed) == pytest.approx(logprobs_of(first), abs=1e-5)
    with pytest.raises(UsageError, match=r"rank=8 .* asks for .*rank=4"):
        on_tinker(tinker_service, tmp_path, lora={"rank": 4})
    record = tmp_path / "tinker.json"
    record.write_text(record.read_text().replace("checkpoint-", "expired-"))
    with pytest.raises(UsageError, match="it may have expired or been deleted"):
        on_tinker(tinker_service, tmp_path)


def test_what_is_skipped_or_refused_leaves_no_gradient_behind(fake_tinker, on_tinker):
    learner = on_tinker(fake_tinker)
    broken = [replace(one, logprobs=[math.nan] * len(one.positions)) for one in samples()]
    assert learner.update([broken], RATE, 0)["updates_skipped"] == 1
    assert (
        "differ from the trainer's"
        in learner.update([[replace(one, version=0) for one in samples()]], RATE, 0)["refusal"]
    )
    cooled = [replace(one, temperatures=[0.7] * len(one.positions)) for one in samples()]
    assert "at temperature 0.7" in learner.update([cooled], RATE, 0)["refusal"]
    assert learner.update([samples()], RATE, 0) == on_tinker(fake_tinker).update([samples()], RATE, 0)


def test_nothing_is_saved_after_a_call_has_failed(fake_tinker, on_tinker, tmp_path):
    learner = on_tinker(fake_tinker)
    fake_tinker.failing_route = "optim_step"
    with pytest.raises(MeshError, match="a worker was lost"):
        learner.update([samples()], RATE, 0)
    assert fake_tinker.routes.count("optim_step") == 1
    with pytest.raises(RunError, match="the state of its weights is unknown"):
        learner.save(tmp_path)


def test_the_norm_is_the_services_to_report(fake_tinker, on_tinker):
    learner = on_tinker(fake_tinker)
    fake_tinker.norm_metrics = lambda norm: {}
    assert "grad_norm" not in learner.update([samples()], RATE, 0)
    fake_tinker.norm_metrics = lambda norm: {"unclipped_grad_l2:mean": "Infinity"}
    with pytest.raises(RunError, match="has applied a gradient that is not finite"):
        learner.update([samples()], RATE, 1)


@pytest.mark.parametrize("tinker_service", [pytest.param("skyrl", marks=ON_SKYRL)], indirect=True)
def test_a_service_that_averages_is_refused_at_the_start(tinker_service, on_tinker):
    with pytest.raises(UsageError, match=r"set the trainer's tinker\.dialect to skyrl_jax"):
        on_tinker(tinker_service, tinker={"dialect": "standard"})


def test_only_what_the_run_itself_discards_is_deleted(fake_tinker, on_tinker, project):
    def save(folder, learner, *steps):
        for step in steps:
            learner.reference()
            folder.checkpointer.save_checkpoint({"step": step}, learner.save)
        return folder.checkpointer

    def kinds():
        return sorted(name.partition("-")[0] for name in fake_tinker.kept())

    run = RunFolder(project.folder / "run")
    save(run, on_tinker(fake_tinker, tinker={"checkpoint_ttl": 3600}), 1, 2, 3)
    shutil.move("run/checkpoints/step_1", "moved away")
    shutil.copytree("run", "copy")
    originals = fake_tinker.kept()

    copy = RunFolder(project.folder / "copy")
    learner = on_tinker(fake_tinker, output_dir="copy")
    copy.checkpointer.discard_all()
    copy.checkpointer.save_final(3, learner.finish)
    assert {name for name in originals if name.startswith("checkpoint")} <= fake_tinker.kept()

    # As after a kill, which has left the sampler's copies behind.
    learner = on_tinker(fake_tinker)
    save(run, learner, 4).prune(keep_last=1, best_step=2)
    run.checkpointer.save_final(4, learner.finish)
    assert kinds() == [*["checkpoint"] * 3, *["final"] * 2, "sampler"]
    on_tinker(fake_tinker, project.folder / "moved away")
    ttls = {(path.rpartition("/")[2].partition("-")[0], ttl) for path, ttl in fake_tinker.ttls.items()}
    assert ttls == {("checkpoint", 3600), ("checkpoint", None), ("final", None), ("sampler", 7 * 24 * 3600)}


def test_an_asynchronous_run_keeps_the_weights_that_replies_may_still_use(fake_tinker, on_tinker):
    learner = on_tinker(fake_tinker, max_staleness=1)
    for _ in range(4):
        learner.reference()
    assert len(fake_tinker.kept()) == 4 and "training_runs" not in fake_tinker.routes
