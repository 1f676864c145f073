"""Training in simulators: the arithmetic, what is refused, and whole runs."""

import json

import numpy
import pytest
import torch

from ng_core.config.load import load_config
from ng_core.modeling.action_policy import ActionPolicy, Blueprint
from ng_core.protocol.arrays import Spaces
from ng_core.protocol.episode import Episode, Trajectory, Transitions
from ng_core.protocol.errors import UsageError
from tests.support.backends import policy_of
from tests.support.project import REPOSITORY, wait_for
from tests.support.robots import corridor
from tests.support.training import held_out, lines, start_training, step_rows
from trainer_server.config import TrainerConfig
from trainer_server.data.transitions import gae, mini_batches
from trainer_server.learner import TorchLearner
from trainer_server.objectives.advantages import grpo

STORED = REPOSITORY / "tests/trainer_server/format_1/embodied"
FAST = {"advantage": "gae", "group_size": 1, "learning_rate": 3e-3, "save_episodes": 1}


def blueprint(choices=None, network="mlp", **kwargs):
    spaces = Spaces(state_size=3, images={}, action_size=2, choices=choices)
    return Blueprint(network=network, network_kwargs=kwargs, chunk_size=2, spaces=spaces)


def trainer(**fields):
    return TrainerConfig(**{"model_server": "m", "sources": {"a": {}}, "embodied": True, "device": "cpu"} | fields)


def trajectory(actor, reward, role="env_0", length=3):
    """Its last chunk is half taken."""
    state = torch.randn(length, 3)
    arrays = {name: tensor.numpy() for name, tensor in actor.act({"state": state}, [""] * length, 0).items()}
    last = numpy.arange(length) == length - 1
    arrays |= {"state": state.numpy(), "reward": reward * last, "steps": 2 - last, "terminated": last}
    arrays |= {"truncated": last & False, "final_value": numpy.zeros(length)}
    return Trajectory(role=role, reward=reward, payload=Transitions.of(arrays, "", [0]))


def test_gae_bootstraps_a_truncation_and_stops_at_either_end():
    table = {"reward": [1, 2, 3, 4], "value": [10, 20, 30, 40], "final_value": [0, 99, 0, 8]}
    table |= {"terminated": [False, True, False, False], "truncated": [False, False, False, True]}
    errors = [2 + 0.5 * 20 - 10, 4 - 20, 6 + 0.5 * 40 - 30, 8 + 0.5 * 8 - 40]
    found = gae({name: numpy.array(column) for name, column in table.items()}, 0.5, 0.8, reward_scale=2)
    assert found == pytest.approx([errors[0] + 0.4 * errors[1], errors[1], errors[2] + 0.4 * errors[3], errors[3]])


def test_grpo_compares_the_same_environment_of_a_tasks_rollouts():
    actor = ActionPolicy(blueprint(), "cpu", 0, None)
    episodes = [Episode(trajectories=[trajectory(actor, reward), trajectory(actor, 1, "env_1")]) for reward in (0, 1)]
    batches = mini_batches([episodes], grpo, trainer(embodied={"epochs": 2, "mini_batch_size": 5}))
    assert batches[0].table["advantage"] == pytest.approx(numpy.repeat([-(0.5**0.5), 0.5**0.5, 0, 0], 3), abs=1e-5)
    assert [len(batch.rows) for batch in batches] == [4] * 6
    assert sorted(numpy.concatenate([batch.rows for batch in batches[:3]])) == list(range(12))


@pytest.mark.parametrize("choices", [None, [2, 3]])
def test_the_distributions_are_torchs(choices):
    actor, count = ActionPolicy(blueprint(choices, log_std=-0.7), "cpu", 0, None), 4000
    torch.nn.init.normal_(actor.network.actor[-1].bias)
    seen, texts = {"state": torch.ones(count, 3)}, [""] * count
    acted, said = actor.act(seen, texts, seed=0), actor.network({}, seen["state"], texts)
    if choices:
        logits = said["logits"].masked_fill(torch.tensor([[False, False, True], [False] * 3]), -torch.inf)
        expected = torch.distributions.Categorical(logits=logits)
        assert torch.allclose(
            torch.nn.functional.one_hot(acted["action"]).float().mean(0), expected.probs[0], atol=0.03
        )
    else:
        expected = torch.distributions.Normal(said["mean"], said["log_std"].exp())
        assert torch.allclose(acted["action"].std(0), expected.stddev[0], atol=0.03)
    logprob, entropy, _ = actor.evaluate_actions(seen, texts, action := acted["action"].clone(), with_entropy=True)
    assert torch.allclose(logprob, expected.log_prob(action).sum(-1), atol=1e-5)
    assert torch.allclose(logprob, acted["logprob"]) and torch.allclose(entropy, expected.entropy().sum(-1))


def test_a_choice_that_the_network_rules_out_leaves_the_entropy_finite():
    actor = ActionPolicy(blueprint([2, 2]), "cpu", 0, None)
    actor.network.actor[-1].bias.data[0] = -torch.inf
    _, entropy, _ = actor.evaluate_actions(
        {"state": torch.ones(1, 3)}, [""], torch.ones(1, 2, 2, dtype=int), with_entropy=True
    )
    entropy.sum().backward()
    assert entropy[0].tolist() == pytest.approx(numpy.log([2, 4]), abs=1e-3)
    assert actor.network.actor[-1].weight.grad.isfinite().all()


def test_the_state_is_whitened_by_all_that_was_trained_on():
    network = ActionPolicy(blueprint(normalize_state=True), "cpu", 0, None).network
    states = torch.cat([torch.randn(30, 3) + 5, 3 * torch.randn(70, 3)])
    for part in states.split([30, 70]):
        network.after_update(part)
    assert torch.allclose(network.scaler(states), (states - states.mean(0)) / states.std(0, correction=0), atol=1e-4)


def test_an_action_that_was_never_taken_has_no_gradient_and_a_nan_changes_nothing():
    config = trainer(advantage="raw", learning_rate=0.1, embodied={"epochs": 1})
    learner = TorchLearner(config, policy_of("", blueprint=blueprint().model_dump()), None)
    backend = learner.backend
    batches = mini_batches([[Episode(trajectories=[trajectory(backend.policy, 1, length=1)])]], lambda r, _: r, config)
    assert learner.update(batches, 0.1, 0)["logprob_abs_diff"] == 0
    assert (backend.policy.network.log_std != 0).tolist() == [[True, True], [False, False]]
    before, batches[0].table["advantage"][0] = backend.policy.network.log_std.tolist(), numpy.nan
    assert (learner.update(batches, 0.1, 0)["updates_skipped"], backend.policy.network.log_std.tolist()) == (1, before)


def test_the_manuals_network(project):
    code = (REPOSITORY / "docs/robots.md").read_text().partition("```python")[2].partition("```")[0]
    actor = ActionPolicy(blueprint(network=f"{project.write('policy.py', code)}:Policy"), "cpu", 0, None)
    assert actor.act({"state": torch.ones(5, 3)}, [""] * 5, seed=0)["action"].shape == (5, 2, 2)


def test_a_network_that_does_not_fit(project):
    code = "import torch\nclass Net(torch.nn.Identity):\n  def forward(self, _, state, __): return {'mean': state}"
    with pytest.raises(UsageError, match=r"it gave \{'mean': \[2, 3\]\}, not \{'mean': \[2, 2, 2\]"):
        ActionPolicy(blueprint(network=f"{project.write('net.py', code)}:Net"), "cpu", 0, None)
    with pytest.raises(UsageError, match="gives no images"):
        ActionPolicy(blueprint(network="cnn"), "cpu", 0, None)
    ActionPolicy(blueprint(hidden_sizes=[8]), "cpu", 0, None).save(project.folder / "other")
    with pytest.raises(UsageError, match=r"actor.0.bias is \[8\]"):
        ActionPolicy(blueprint(), "cpu", 0, project.folder / "other")


@pytest.mark.parametrize(
    ("recipe", "arguments", "message"),
    [
        ("cartpole", "+trainer.lora=true", "lora: is for language models"),
        ("cartpole", "+trainer.kl_coefficient=0.1", "kl_coefficient: is for language models"),
        ("cartpole", "+trainer.ranks=2", "ranks: is for language models"),
        ("cartpole", "+trainer.max_prompt_tokens=8", "max_prompt_tokens: is for language models"),
        ("cartpole", "+responses_create_params.temperature=0.5", "temperature is for language models"),
        ("cartpole", "+trainer.embodied=false", "needs `embodied: true`"),
        ("cartpole", "+trainer.advantage=grpo +trainer.group_size=2", "grpo needs whole ones"),
        (
            "cartpole",
            "+trainer.advantage=raw ~cartpole_agent.rollout_steps +trainer.embodied.discount=0.9",
            "only with",
        ),
        ("cartpole", "+policy_model.model_type=openvla", "use `vla_model`"),
        ("cartpole", "+policy_model.network=cnnn", "did you mean 'cnn'?"),
        ("cartpole", "+policy_model.entrypoint=net.py:Net", "'net.py' is not in the working folder"),
        ("cartpole", "+c.resources_servers.example_counter={} +cartpole_agent.resources_server=c", "no gymnasium_env"),
        ("quickstart", "+trainer.embodied.epochs=2", "is no action_model"),
    ],
)
def test_what_does_not_apply_is_refused(project, recipe, arguments, message):
    [error] = load_config([f"+config_paths=[configs/train_{recipe}.yaml]", *arguments.split()]).errors
    assert message in str(error)


def test_the_stored_formats_open():
    [stored] = Episode.model_validate(lines(STORED / "step_1.jsonl")[0]["episode"]).trajectories
    described = json.loads((STORED / "step_1/config.json").read_text())
    config = trainer(advantage="gae")
    learner = TorchLearner(config, policy_of("", blueprint=described), STORED / "step_1")
    update = learner.update(mini_batches([[Episode(trajectories=[stored])]], grpo, config), 1e-3, 0)
    assert (update["environment_steps"], update["updates_skipped"]) == (stored.payload.read()["steps"].sum(), 0)


def test_a_stored_episode_of_format_2_has_its_actions_and_describes_its_frames():
    [row] = lines(REPOSITORY / "tests/trainer_server/format_2/embodied/step_1.jsonl")
    stored = Episode.model_validate(row["episode"]).trajectories[0]
    assert stored.payload.read()["reward"].sum() == pytest.approx(stored.reward)
    assert stored.payload.bulk.arrays["image.render"].shape[0] == len(stored.payload.read()["action"]) == 2


def train(project, recipe, *arguments):
    project.start("ng_train", f"+config_paths=[configs/train_{recipe}.yaml]", "+output_dir=run", *arguments).ends_with(
        0, 900
    )
    rows = step_rows(project)
    assert max(row["logprob_abs_diff"] for row in rows) < 1e-3
    return rows


def last_validation(project):
    return [row for row in lines(project.folder / "run/metrics.jsonl") if "val_reward_mean" in row][-1]


@pytest.mark.robots
def test_cartpole_learns_and_its_weights_can_be_evaluated(project):
    rows = train(
        project, "cartpole", "+max_steps=5", "+cartpole_agent.rollout_steps=200", "+trainer.validation_limit=1"
    )
    assert rows[-1]["reward_mean"] > 2 * rows[0]["reward_mean"]
    assert {row["environment_steps"] for row in rows} == {4000}
    project.write("in.jsonl", [{"prompt": "Balance the pole.", "seed": 0}])
    trained = ["+policy_model.model_name=run/final", "+responses_create_params.temperature=0"]
    project.write("mesh.yaml", {"config_paths": ["configs/train_cartpole.yaml"]})
    project.collect(*trained)
    assert project.metrics()["mean_reward"] == held_out(project)[5]


@pytest.mark.robots
def test_a_run_whose_servers_are_killed_ends_with_the_weights_of_one_that_is_left_alone(project):
    model = {"network": "cnn", "chunk_size": 2, "network_kwargs": {"normalize_state": True}}
    fields = FAST | {"max_steps": 7, "save_every": 2, "learning_rate": 3e-4}
    corridor(project, {"env_kwargs": {"continuous": True}}, model, {"num_envs": 4, "rollout_steps": 16}, fields)
    start_training(project, "+output_dir=alone").ends_with(0)
    start_training(project, "+max_steps=3").ends_with(0)
    hold = project.write("hold", "")
    command = start_training(project, "+trainer.weight_sync=http")
    wait_for((project.folder / "held").exists, 240)
    hold.unlink()
    assert len(step_rows(project)) == 5
    for process in command.descendants():
        process.kill()
    command.ends_with(0)
    assert [row["step"] for row in step_rows(project)] == list(range(1, 8))
    weights = [(project.folder / run / "final/model.safetensors").read_bytes() for run in ("alone", "run")]
    assert weights[0] == weights[1]


@pytest.mark.robots
def test_grpo_on_success_trains_a_users_network_without_a_value(project):
    fields = {"group_size": 4, "learning_rate": 0.05, "max_steps": 8, "max_staleness": 1, "loss": "decoupled_ppo"}
    corridor(project, {"reward": "success"}, {"entrypoint": "networks.py:NoValue"}, {"num_envs": 6}, fields)
    start_training(project).ends_with(0)
    rows = step_rows(project)
    assert rows[0]["success_rate"] < 0.4 and rows[-1]["success_rate"] == rows[-1]["reward_mean"] > 0.7
    first, *others = lines(project.folder / "run/episodes/step_1.jsonl")
    assert {row["seed"] for row in others} == {first["seed"]} and first["seed"] >= 2**30
    assert "gae needs a value" in start_training(project, "+check=true", "+trainer.advantage=gae").ends_with(2).output


@pytest.mark.robots
def test_images_and_chunks_on_metaworld(project):
    rows = train(project, "metaworld_images", "+max_steps=2", "+reach.max_episode_steps=12", "+trainer.save_episodes=1")
    assert [row["environment_steps"] for row in rows] == [24, 24] and rows[-1]["grad_norm"] > 0
    [row] = lines(project.folder / "run/episodes/step_1.jsonl")
    payload = Episode.model_validate(row["episode"]).trajectories[0].payload
    arrays = payload.read()
    assert (arrays["action"].shape, arrays["steps"].tolist()) == ((2, 8, 4), [8, 4])
    assert "image.render" not in arrays and payload.bulk.arrays["image.render"].shape[0] == 2


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, 1, 2])
def test_the_cartpole_recipe(project, seed):
    train(project, "cartpole", f"+seed={seed}")
    assert last_validation(project)["val_reward_mean"] >= 475


@pytest.mark.slow
@pytest.mark.timeout(1000)
def test_the_metaworld_recipe(project):
    train(project, "metaworld")
    assert last_validation(project)["val_success_rate"] >= 0.8
