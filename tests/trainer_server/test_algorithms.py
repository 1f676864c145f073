"""Advantages, losses and token weights against worked examples."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ng_core.protocol.episode import Episode, Exchange, Sequence, Tokens, Trace, Trajectory, Turn, claim
from ng_core.protocol.errors import UsageError
from trainer_server.config import TrainerConfig
from trainer_server.data.batching import mini_batches
from trainer_server.objectives import losses
from trainer_server.objectives.advantages import ESTIMATORS, NEED_A_GROUP, discounted
from trainer_server.objectives.token_gae import gae


def estimate(name, *groups, tokens=None):
    """For trajectories of one turn."""
    returns = [[[reward] for reward in group] for group in groups]
    counts = [[[count] for count in group] for group in tokens or [[1] * len(group) for group in groups]]
    return [value for group in ESTIMATORS[name](returns, counts) for [value] in group]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        # Means 1 and 4; sample standard deviations sqrt(3) and sqrt(2).
        ("grpo", [-0.57735, -0.57735, 1.1547, -0.70711, 0.70711]),
        ("grpo_no_std", [-1, -1, 2, -1, 1]),
        ("rloo", [-1.5, -1.5, 3, -2, 2]),
        # Mean 2.2 and variance 3.76 over the batch.
        ("reinforce_plus_plus", [-1.13456, -1.13456, 0.41257, 0.41257, 1.44399]),
        # Less the groups' means, the variance is 1.6.
        ("reinforce_plus_plus_baseline", [-0.79057, -0.79057, 1.58114, -0.79057, 0.79057]),
        ("raw", [0, 0, 3, 3, 5]),
    ],
)
def test_advantages(name, expected):
    assert estimate(name, [0, 0, 3], [3, 5]) == pytest.approx(expected, abs=1e-4)


def test_reinforce_plus_plus_whitens_over_tokens():
    # Mean 0.25 and variance 3/16.
    found = estimate("reinforce_plus_plus", [0, 1], tokens=[[3, 1]])
    assert found == pytest.approx([-0.57735, 1.73205], abs=1e-4)


@pytest.mark.parametrize("name", ["grpo", "grpo_no_std", "rloo"])
@given(st.floats(-1e6, 1e6), st.integers(1, 9))
def test_equal_rewards_and_a_group_of_one_get_exactly_zero(name, reward, size):
    low, high, *rest = estimate(name, [0, 1], [2, 2, 2], [7], [reward] * size)
    assert low == -high < 0
    assert rest == [0] * (4 + size)


def test_a_batch_without_any_difference_gets_zero():
    assert all(estimate(name, [0.1] * 3) == [0] * 3 for name in {*NEED_A_GROUP, "reinforce_plus_plus"})


def test_turns_are_discounted_backwards_and_compared_with_their_group():
    assert discounted([1, 0, 2], 0.5) == [1.5, 1, 2]
    # The trajectories' means are 0.75 and 0, and their mean squares about 0.375 are 13/64 and 9/64.
    [[long, short]] = ESTIMATORS["grpo"]([[[0.5, 1], [0]]], None)
    assert [*long, *short] == pytest.approx([value / math.sqrt(22 / 64) for value in (0.125, 0.625, -0.375)], abs=1e-4)


def tensors(*rows):
    import torch

    return [torch.tensor(row, dtype=torch.float64) for row in rows]


def test_ppo_clips_apart_on_each_side_and_the_dual_clip_bounds_the_loss():
    ratios, advantages = tensors([1.1, 2, 0.5, 0.5, 2, 10], [1, 1, 1, -1, -1, -2])
    logprobs = ratios.log().requires_grad_()
    loss = losses.ppo(logprobs, None, 0 * ratios, advantages, clip=losses.Clip(0.2, 0.28, None))
    assert loss.tolist() == pytest.approx([-1.1, -1.28, -0.5, 0.8, 2, 20])
    dual = losses.ppo(logprobs, None, 0 * ratios, advantages, clip=losses.Clip(0.2, 0.28, 3))
    dual.sum().backward()
    assert dual.tolist() == pytest.approx([-1.1, -1.28, -0.5, 0.8, 2, 6])
    assert logprobs.grad.tolist() == pytest.approx([-1.1, 0, -0.5, 0, 2, 0])


@pytest.mark.parametrize(("drop", "expected"), [(False, [-2.2, -0.6, -5]), (True, [-2.2, -0.6, 0])])
def test_decoupled_ppo_clips_against_the_start_and_caps_the_weight(drop, expected):
    now, start, sampler = (row.log() for row in tensors([0.22, 0.4, 0.8], [0.2, 0.2, 0.8], [0.1, 0.4, 0.1]))
    found = losses.decoupled_ppo(now, start, sampler, 1 + 0 * now, clip=losses.Clip(0.2, 0.2, None), cap=5, drop=drop)
    assert found.tolist() == pytest.approx(expected)


@pytest.mark.parametrize(("name", "expected"), [("k1", 0.693147), ("k2", 0.240227), ("k3", 0.193147)])
def test_kl_estimators(name, expected):
    now, reference = (row.log() for row in tensors([0.4], [0.2]))
    assert losses.kl(now, reference, name).item() == pytest.approx(expected, abs=1e-6)
    [around] = tensors([-1, -2])
    losses.kl(around.requires_grad_(), reference, name).sum().backward()
    assert around.grad[0] > 0 > around.grad[1]


def trajectory(reward, *lengths, role="policy", **more):
    """A token of context before each turn."""
    mask, turns = [], []
    for length in lengths:
        draw = {"response_id": "r", "temperature": 1, "top_p": 1, "top_k": None}
        turns.append(Turn(**draw, start=len(mask) + 1, end=len(mask) + 1 + length))
        mask += [0] + [1] * length
    sequence = Sequence(ids=[5] * len(mask), loss_mask=mask, logprobs=[-m for m in mask], versions=mask, turns=turns)
    return Trajectory(role=role, reward=reward, payload=Tokens(sequences=[sequence]), **more)


def batches(tasks, estimator="grpo_no_std", **fields):
    config = TrainerConfig(model_server="m", sources={}, **fields)
    episodes = [[Episode(trajectories=trajectories) for trajectories in task] for task in tasks]
    return mini_batches(episodes, ESTIMATORS.get(estimator, estimator), config)


def test_groups_are_by_task_and_role():
    first = [[trajectory(1, 1), trajectory(5, 1, role="judge")], [trajectory(7, 1, role="judge"), trajectory(0, 1)]]
    [samples] = batches([first, [[trajectory(9, 1)]]])
    assert [(sample.group, *sample.advantages) for sample in samples] == [(0, 0.5), (0, -0.5), (1, -1), (1, 1), (2, 0)]


def test_each_turns_tokens_get_its_return():
    task = [[trajectory(1, 2, 1)], [trajectory(1, 1, 1, turn_rewards=[3, 2])]]
    [[plain, shaped]] = batches([task], "raw", turn_discount=0.5)
    assert (plain.positions, plain.advantages, shaped.advantages) == ([1, 2, 4], [0.5, 0.5, 1], [4, 2])
    with pytest.raises(ValueError, match="1 values for 2 model turns"):
        trajectory(1, 1, 1, turn_rewards=[3])


def test_the_environments_discount_counts_unless_the_trainer_has_one_and_spares_equal_rewards():
    def advantages(rewards, **fields):
        task = [[trajectory(reward, 1, 1, turn_discount=0.5)] for reward in rewards] + [[trajectory(1, 1)]]
        return [sample.advantages for sample in batches([task], **fields)[0]]

    assert advantages([4]) == [[0, 2], [-1]]
    assert advantages([4], turn_discount=1) == [[1.5, 1.5], [-1.5]]
    assert advantages([1, 1]) == [[0, 0], [0, 0], [0]]


@pytest.mark.parametrize(
    ("parents", "expected"),
    [([None, None, 0], [321, 320, 300]), ([None, 0, 0, 1], [4321, 4320, 4300, 4000])],
)
def test_a_side_call_gets_its_own_reward(parents, expected):
    draw = {"response_id": "r", "temperature": 1, "top_p": 1, "top_k": None, "choice": 0, "logprobs": [-1]}
    calls = [Exchange(parent=at, added_ids=[9], sampled_ids=[n], versions=[0], **draw) for n, at in enumerate(parents)]
    [tokens] = claim(Trace(has_tokens=True, exchanges=calls), [None])
    rewards = [1, 20, 300, 4000][: len(parents)]
    [samples] = batches(
        [[[Trajectory(role="policy", reward=0, turn_rewards=rewards, payload=tokens)]]], "raw", advantage="raw"
    )
    returns = {s.ids[at]: value for s in samples for at, value in zip(s.positions, s.advantages, strict=True)}
    assert returns == dict(enumerate(expected))


@pytest.mark.parametrize("estimator", ["grpo", "rloo"])
def test_equal_rewards_get_zero_however_they_are_given(estimator):
    late, plain = trajectory(0.3, 1, 1, 1, turn_rewards=[0, 0, 1]), trajectory(1, 1, 1)
    [samples] = batches([[[late], [trajectory(7, 1, turn_rewards=[1])], [plain]]], estimator, turn_discount=0.99)
    assert [sample.advantages for sample in samples] == [[0, 0, 0], [0], [0, 0]]
    # The same reported reward does not hide that the rewards to learn from differ.
    [samples] = batches([[[trajectory(1, 1, turn_rewards=[reward])] for reward in (0, 1)]], estimator)
    assert samples[0].advantages[0] < 0 < samples[1].advantages[0]


def test_denominators_count_groups_without_advantage():
    tasks = [[[trajectory(0, 1)], [trajectory(1, 3)]], [[trajectory(1, 2)], [trajectory(1, 4)]]]
    assert [sample.weight for sample in batches(tasks)[0]] == [1 / 10] * 4
    assert [sample.weight for sample in batches(tasks, average="sequence")[0]] == [1 / 4, 1 / 12, 1 / 8, 1 / 16]
    assert sorted([s.weight for s in b] for b in batches(tasks, mini_batches=2)) == [[1 / 6] * 2, [1 / 4] * 2]


@pytest.mark.parametrize("result", [None, [[1, 2]], [[[1]]], [[[1], [math.nan]]]])
def test_a_users_estimator_that_returns_nonsense_is_named(result):
    with pytest.raises(UsageError, match="advantage: "):
        batches([[[trajectory(0, 1)], [trajectory(1, 1)]]], lambda *_: result)


def test_a_constant_length_divides_every_trajectory_alike():
    [samples] = batches([[[trajectory(0, 1)], [trajectory(1, 3)]]], average="constant", average_length=10)
    assert [sample.weight for sample in samples] == [1 / 20] * 2


def test_the_overlong_penalty_rises_over_its_buffer_and_parts_equal_rewards():
    task = [[trajectory(1, *lengths)] for lengths in ([6], [3, 4], [10], [12])]
    penalty = {"max_tokens": 10, "buffer_tokens": 4, "factor": 2}
    [samples] = batches([task], "raw", overlong_penalty=penalty)
    assert [set(sample.advantages) for sample in samples] == [{1}, {0.5}, {-1}, {-1}]
    assert task[3][0].turn_rewards is None


def test_a_cut_reply_that_is_masked_has_no_loss_and_still_counts_in_the_baseline():
    task = [[trajectory(1, 2)], [trajectory(0, 9, is_cut=True)]]
    [[sample]] = batches([task], mask_cut_replies=True)
    assert (sample.advantages, sample.weight) == ([0.5, 0.5], 1 / 2)
    assert batches([task[1:]], mask_cut_replies=True) == []
    assert len(batches([task])[0]) == 2


@pytest.mark.parametrize(("reward_coefficient", "expected"), [(1, [4, 0]), (0, [1, -3])])
def test_a_teacher_adds_its_log_ratio_to_each_tokens_advantage(reward_coefficient, expected):
    taught = trajectory(3, 2)
    taught.sequences[0].teacher_logprobs = [-9, -0.5, -2.5]
    [[sample]] = batches([[[taught]]], "raw", teacher_coefficient=2, reward_coefficient=reward_coefficient)
    assert sample.advantages == expected


@given(st.lists(st.tuples(st.floats(-5, 5), st.floats(-5, 5)), min_size=1, max_size=9), st.floats(0, 1))
def test_gae_over_tokens_is_the_decayed_sum_of_temporal_differences(steps, decay):
    rewards, values = map(list, zip(*steps, strict=True))
    deltas = [reward + after - value for reward, value, after in zip(rewards, values, [*values[1:], 0], strict=True)]
    expected = [sum(decay**n * delta for n, delta in enumerate(deltas[at:])) for at in range(len(steps))]
    assert gae(discounted(rewards, 1), values, decay) == pytest.approx(expected, abs=1e-9)


def test_gspo_clips_whole_sequences():
    import torch

    # The first sequence's ratio is 1 although each token is far off. The second's is above the clip.
    logprobs = torch.tensor([1.0, -1.0, 0.0, 0.6], requires_grad=True)
    loss = losses.gspo(logprobs, torch.zeros(4), torch.ones(4), [2, 2], clip=losses.Clip(0.1, 0.1, None))
    loss.sum().backward()
    assert loss.tolist() == pytest.approx([-1, -1, -1.1, -1.1])
    assert logprobs.grad.tolist() == [-1, -1, 0, 0]


def test_cispo_caps_the_weight_and_keeps_the_gradient():
    import torch

    logprobs = torch.tensor([0.1, 9.0]).log().requires_grad_()
    losses.cispo(logprobs, None, torch.zeros(2), torch.ones(2), clip=losses.Clip(0.2, 1, None)).sum().backward()
    assert logprobs.grad.tolist() == pytest.approx([-0.1, -2])


@pytest.mark.parametrize("name", ["linear", "cosine"])
def test_a_schedule_falls_as_that_of_transformers_does(name):
    import torch
    import transformers

    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1)
    [theirs] = transformers.get_scheduler(name, optimizer, num_warmup_steps=3, num_training_steps=20).lr_lambdas
    fields = {"learning_rate": 3, "min_learning_rate": 1, "warmup_steps": 3, "learning_rate_schedule": name}
    config = TrainerConfig(model_server="m", sources={}, **fields)
    expected = [0.75, 1.5, 2.25, *(1 + 2 * theirs(step) for step in range(3, 20))]
    assert [config.learning_rate_at(step, 20) for step in range(20)] == pytest.approx(expected)
