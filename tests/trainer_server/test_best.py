import pytest

from ng_core.protocol.errors import UsageError
from trainer_server.best import Best, BestConfig, Ranking


def rows(*values, name="val_reward_mean"):
    return [{"step": step, name: value, "val_seconds": 1} for step, value in enumerate(values)]


def ranking(**fields):
    return Ranking(BestConfig(**fields), first_step=0)


def test_the_best_is_the_first_of_the_highest_that_has_a_checkpoint():
    measured = rows(0.9, 0.2, 0.7, None, 0.7, 0.8)
    assert ranking().best(measured, among=range(5)) == Best(2, "val_reward_mean", 0.7)
    assert ranking().best(measured, among=[0, 3]) is None


@pytest.mark.parametrize(
    ("name", "fields", "step"),
    [
        ("val_loss", {}, 1),
        ("val_gloss", {"best_metric": "val_gloss"}, 2),
        ("a/val_steps", {"best_metric": "a/val_steps", "best_is": "lowest"}, 1),
    ],
)
def test_which_end_is_the_best(name, fields, step):
    assert ranking(**fields).best(rows(0, 1, 2, name=name), among=[1, 2]).step == step


@pytest.mark.parametrize(
    ("values", "delta", "stalled"),
    [
        ((0.9, 0.5, 0.5), 0, False),
        ((0, 0.5, 0.5, 0.4), 0, True),
        ((0, 0.5, 0.4, 0.51, 0.4), 0, False),
        ((0, 0.5, 0.4, 0.51), 0.05, True),
        ((0, 0.5, 0.53, 0.56), 0.05, False),
    ],
)
def test_early_stopping(values, delta, stalled):
    assert ranking(early_stopping_patience=2, early_stopping_min_delta=delta).has_stalled(rows(*values)) == stalled


def test_a_misspelt_metric_is_refused():
    with pytest.raises(UsageError, match="did you mean 'val_reward_mean'"):
        ranking(best_metric="val_reward_maen").require_metric(rows(1)[0])
