import pytest

from models_servers.tokens.engine_silence import LOOKS, SILENT_SECONDS, Silence

# What answers at one look: the front end, the scheduler, and another engine's scheduler.
WELL, ALL_BUSY, BEHIND, NOTHING = (True, True, True), (True, False, False), (True, False, True), (False, False, False)


@pytest.mark.parametrize(
    ("looks", "is_gone", "lags"),
    [
        ([NOTHING] * (LOOKS - 1), False, False),
        ([NOTHING] * LOOKS, True, False),
        ([NOTHING] * LOOKS + [ALL_BUSY], False, False),
        ([ALL_BUSY] * 100, False, False),
        ([BEHIND] * LOOKS, False, True),
        ([BEHIND] * LOOKS + [WELL], False, False),
        ([BEHIND] * (LOOKS - 1) + [ALL_BUSY, BEHIND], False, False),
        ([BEHIND] * LOOKS + [ALL_BUSY], False, True),
        ([BEHIND] * LOOKS + [ALL_BUSY, WELL], False, False),
        ([ALL_BUSY] * 50 + [BEHIND] * 49, False, False),
        ([ALL_BUSY] * 50 + [BEHIND] * 50, False, True),
    ],
)
def test_the_verdict(looks, is_gone, lags):
    silence = Silence()
    for front_end, scheduler, another in looks:
        silence.note(front_end_answered=front_end, scheduler_answered=scheduler, another_answered=another)
    assert (silence.is_gone, silence.lags) == (is_gone, lags)


def test_it_comes_within_a_minute():
    """A call waits for up to two looks before the first question, and the fault may come just after an answer."""
    assert SILENT_SECONDS * (LOOKS + 3) / LOOKS < 60
