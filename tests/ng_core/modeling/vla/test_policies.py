"""Each family's arithmetic beside its own library's, and what it refuses."""

import json
import math
import shutil

import numpy
import pytest
import safetensors.torch
import torch

from ng_core.modeling.vla.loading import load_policy
from ng_core.protocol.errors import UsageError
from tests.support.vla import (
    FAMILIES,
    FLOWS,
    SPACES,
    actions_in_own_library,
    blueprint_of,
    chance_for,
    observations,
    seen_by,
)

pytestmark = pytest.mark.robots
EXPLORERS = [(family, {}) for family in FAMILIES] + [(family, {"flow": {"method": "noise"}}) for family in FLOWS]
if "openvla" in FAMILIES:
    EXPLORERS.append(("openvla", {"temperature": 1.6}))


@pytest.fixture
def load(vla_checkpoint):
    def load(family, **fields):
        return load_policy(blueprint_of(family, **{"model_name": vla_checkpoint(family)} | fields), torch.float32)

    return load


@pytest.mark.parametrize(("family", "fields"), EXPLORERS)
def test_log_probs_and_values_are_found_again_in_another_batch(load, family, fields):
    policy = load(family, **fields)
    for parameter in policy.heads.parameters():
        parameter.normal_(0, 0.1)
    table = observations(6)
    chosen = policy.act(seen_by(policy, table), chance_for(policy, 6), explores=True)
    assert chosen["action"].shape == chosen["logprob"].shape == (6, 2, 3)
    for rows in ([1], [4, 0], [5, 3, 2]):
        found = policy.evaluate(seen_by(policy, table, rows), {name: tensor[rows] for name, tensor in chosen.items()})
        assert found.logprobs.numpy() == pytest.approx(chosen["logprob"][rows].numpy(), abs=1e-4)
        assert found.values.numpy() == pytest.approx(chosen["value"][rows].numpy(), abs=1e-4)


@pytest.mark.parametrize("family", FLOWS)
def test_without_noise_a_flow_gives_the_actions_of_its_own_library(load, family):
    policy = load(family)
    table = observations(3)
    chance = chance_for(policy, 3)
    ours = policy.act(seen_by(policy, table), chance, explores=False)["action"].numpy()
    theirs = list(actions_in_own_library(family, policy.folder, table, chance["start"]))
    assert ours == pytest.approx(numpy.array(theirs), abs=1e-4)
    assert not numpy.allclose(ours, policy.act(seen_by(policy, table), chance, explores=True)["action"], atol=0.01)


@pytest.mark.parametrize("family", FAMILIES)
def test_each_input_changes_the_log_probs(load, family):
    policy = load(family)
    table = observations(3)
    chosen = policy.act(seen_by(policy, table), chance_for(policy, 3), explores=True)
    other = observations(3, seed=1) | {"instruction": table["instruction"][[1, 2, 0]]}
    unused = {"openvla": ("state", "image.wrist"), "openvla_oft": ("state",)}.get(family, ())
    for name in table:
        found = policy.evaluate(seen_by(policy, table | {name: other[name]}), chosen)
        assert ((found.logprobs - chosen["logprob"]).abs().max() < 1e-4) == (name in unused), name


def test_the_noisy_step_of_flow_sde_follows_its_formula(load):
    policy = load(FLOWS[0], flow={"steps": 4, "noise_level": 0.7})
    seen = seen_by(policy, observations(4))
    chance = chance_for(policy, 4) | {"noisy_step": torch.arange(4)}
    chosen = policy.act(seen, chance, explores=True)
    before, after = chosen["denoising_points"].unbind(1)
    times = [1, 0.75, 0.5, 0.25]
    velocity = policy.velocity(policy.encode(seen), before, torch.tensor(times))
    for row, time in enumerate(times):
        sigma = 0.7 * math.sqrt(time / max(1 - time, 0.25))
        drift = velocity[row] + sigma**2 / (2 * time) * (before[row] + (1 - time) * velocity[row])
        noise = chance["noise"][row, row]
        assert after[row].numpy() == pytest.approx((before[row] - drift / 4 + sigma / 2 * noise).numpy(), abs=1e-4)
        density = -(noise**2) / 2 - math.log(sigma / 2 * math.sqrt(math.tau))
        assert chosen["logprob"][row].numpy() == pytest.approx(density[:2, :3].numpy(), abs=1e-4)


@pytest.mark.skipif("openvla" not in FAMILIES, reason="this is LeRobot's interpreter")
class TestOutsideLeRobot:
    def test_tokens_are_drawn_by_their_probabilities(self, load):
        policy = load("openvla_oft", temperature=0.7)
        seen = seen_by(policy, observations(1), [0] * 400)
        chosen = policy.act(seen, chance_for(policy, 400), explores=True)
        tokens = chosen["tokens"][:, 0]
        for token in tokens.unique():
            probability = chosen["logprob"][tokens == token][0, 0, 0].exp().item()
            assert (tokens == token).float().mean().item() == pytest.approx(probability, abs=0.07)

    def test_actions_become_tokens_and_come_back_in_the_simulators_units(self, load, vla_checkpoint, tmp_path):
        shutil.copytree(vla_checkpoint("openvla"), tmp_path, dirs_exist_ok=True)
        statistics = {"q01": [0, -4, 0], "q99": [3, 2, 1], "mask": [True, True, False]}
        (tmp_path / "dataset_statistics.json").write_text(json.dumps({"a": {"action": statistics}, "b": {}}))
        with pytest.raises(UsageError, match="choose one of the checkpoint's data sets: a, b"):
            load("openvla", model_name=str(tmp_path))
        policy = load("openvla", model_name=str(tmp_path), unnorm_key="a", gripper="opens_at_minus_1")
        actions = torch.tensor([[[0.05, 1.95, -1], [99, -1.1, 1]]])
        choices = policy._encoded(policy.from_simulator(actions))
        assert choices.tolist() == [[15, 1, 0, 0, 8, 8]]
        found = policy.to_simulator(policy._decoded(choices))
        assert found.numpy() == pytest.approx(numpy.array([[[0.1, 1.8, -1], [2.9, -1, 1]]]), abs=1e-5)

    def test_a_checkpoint_as_lerobot_saves_it_gives_its_statistics(self, load, vla_checkpoint, tmp_path):
        source = vla_checkpoint("pi05")
        shutil.copy(f"{source}/model.safetensors", tmp_path)
        with open(f"{source}/config.json") as file:
            config = json.load(file)
        config["type"] = config.pop("model_type")
        config["normalization_mapping"] = {"STATE": "MEAN_STD", "ACTION": "QUANTILES"}
        (tmp_path / "config.json").write_text(json.dumps(config))
        with pytest.raises(UsageError, match="it has no processor, so set `tokenizer`"):
            load("pi05", model_name=str(tmp_path))
        with pytest.raises(UsageError, match="statistics of the state are missing"):
            load("pi05", model_name=str(tmp_path), tokenizer=source)
        values = {"mean": 1.0, "std": 2.0, "q01": 3.0, "q99": 7.0}
        stored = {f"{of}.{n}": torch.full([3], v) for of in ("observation.state", "action") for n, v in values.items()}
        safetensors.torch.save_file(stored, tmp_path / "policy_preprocessor_step_2_normalizer_processor.safetensors")
        policy = load("pi05", model_name=str(tmp_path), tokenizer=source)
        assert policy.unnormalized(torch.tensor([-1.0, 0, 1])).tolist() == [3, 5, 7]
        assert policy.processor.normalize(torch.tensor([1.0, 3, 5]), "state").tolist() == [0, 1, 2]

    @pytest.mark.parametrize(
        ("family", "fields", "message"),
        [
            ("pi0", {"cameras": {"base": "frnt"}}, "cameras.base: the simulator has no camera 'frnt'; did you mean"),
            ("openvla", {"cameras": {"left_wrist": "wrist"}}, "the model has no input 'left_wrist'; it has base"),
            ("pi0", {"state": ["hands"]}, "the simulator has no 'hands'; did you mean 'hand'"),
            ("pi05", {"state": "all"}, r"takes 3 numbers, and this gives it 6. The simulator's parts are joints \(3\)"),
            ("pi0", {"chunk_size": 5}, "chunk_size is 5, but the model predicts 4 actions"),
            ("pi0", {"statistics": {"state_q01": [0]}}, "pi0 takes state_mean, .* and not state_q01"),
            ("pi0", {"statistics": {"actions_mean": [0] * 3, "actions_std": [1]}}, "3 in mean, 1 in std"),
            ("pi0", {"statistics": {"state_mean": [0] * 3, "state_std": [1, -1, 1]}}, "std of its state is negative"),
            ("openvla", {"statistics": {"actions_q01": [1] * 3, "actions_q99": [0] * 3}}, "is above the q99"),
            ("openvla", {"spaces": SPACES.model_copy(update={"action_size": 7})}, "3 numbers, and the simulator's 7"),
            ("pi0", {"spaces": SPACES.model_copy(update={"choices": [2] * 3})}, "actions are discrete"),
            ("pi0", {"model_name": "results/first/final"}, "there is no such folder"),
        ],
    )
    def test_a_mismatch_is_refused(self, load, family, fields, message):
        with pytest.raises(UsageError, match=message):
            load(family, **fields)

    def test_another_kind_of_checkpoint_is_refused(self, load, vla_checkpoint, tmp_path):
        with pytest.raises(UsageError, match="describes pi05, not pi0"):
            load("pi0", model_name=vla_checkpoint("pi05"))
        shutil.copytree(vla_checkpoint("openvla"), tmp_path, dirs_exist_ok=True)
        (tmp_path / "action_head--150000_checkpoint.pt").touch()
        with pytest.raises(UsageError, match="not a policy of action tokens"):
            load("openvla_oft", model_name=str(tmp_path))


@pytest.mark.parametrize("family", FAMILIES)
def test_a_missing_tensor_is_refused(load, vla_checkpoint, tmp_path, family):
    shutil.copytree(vla_checkpoint(family), tmp_path, dirs_exist_ok=True)
    tensors = safetensors.torch.load_file(tmp_path / "model.safetensors")
    del tensors[next(name for name in tensors if name.endswith("k_proj.weight"))]
    safetensors.torch.save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    with pytest.raises(UsageError, match=r"k_proj\.weight"):
        load(family, model_name=str(tmp_path))
