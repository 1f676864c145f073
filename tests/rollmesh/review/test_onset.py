import random

from rollmesh.review.onset import Count, Rise, clearest_rise


def counts(hits, total=16):
    return [Count(step, count, total) for step, count in enumerate(hits, 1)]


def test_a_stray_early_case_does_not_hide_the_rise():
    assert clearest_rise(counts([0, 1, 0, 1, 12, 16, 14, 14])) == Rise(5, 2 / 64, 56 / 64)


def test_a_steady_or_falling_share_has_no_rise():
    for hits in ([], [3], [0, 0, 0], [16, 16], [16, 14, 2, 0]):
        assert clearest_rise(counts(hits)) is None


def test_chance_seldom_gives_one():
    generator = random.Random(0)
    runs = [[sum(generator.random() < 0.2 for _ in range(16)) for _ in range(30)] for _ in range(300)]
    assert sum(clearest_rise(counts(hits)) is not None for hits in runs) <= 9
