import pytest
from hypothesis import given
from hypothesis import strategies as st

from ng_core.protocol.episode import Exchange, Trace, Trajectory, claim
from ng_core.protocol.errors import MeshError


def trace_of(parents, **more):
    """Exchange n adds the id 100 + n and samples the id n."""
    draw = {"temperature": 1, "top_p": 1, "top_k": None, "choice": 0, "logprobs": [-1], "versions": [3]}
    exchanges = [
        Exchange(response_id=f"r{n}", parent=parent, added_ids=[100 + n], sampled_ids=[n], **draw)
        for n, parent in enumerate(parents)
    ]
    return Trace(has_tokens=True, exchanges=exchanges, **more)


def test_an_unclaimed_exchange_is_only_context():
    [tokens] = claim(trace_of([None, 0, 1, 2]), [["r0", "r2"]])
    [sequence] = tokens.sequences
    assert sequence.ids == [100, 0, 101, 1, 102, 2]
    assert sequence.loss_mask == [0, 1, 0, 0, 0, 1]
    assert (sequence.logprobs, sequence.versions) == ([0, -1, 0, 0, 0, -1], [-1, 3, -1, -1, -1, 3])


trees = st.integers(0, 8).flatmap(lambda size: st.tuples(*(st.sampled_from([None, *range(n)]) for n in range(size))))


@given(trees, st.sets(st.integers(0, 7)))
def test_a_sampled_token_carries_loss_exactly_once(parents, first):
    first = {n for n in first if n < len(parents)}
    payloads = claim(trace_of(parents), [[f"r{n}" for n in first], None])
    with_loss = [
        sorted(id for s in tokens.sequences for id, mask in zip(s.ids, s.loss_mask, strict=True) if mask)
        for tokens in payloads
    ]
    assert with_loss == [sorted(first), sorted(set(range(len(parents))) - first)]


@given(trees)
def test_turns_are_in_the_order_of_the_calls_however_they_branch(parents):
    [tokens] = claim(trace_of(parents), [None])
    turns = Trajectory(role="policy", reward=0, payload=tokens).turns
    assert [turn.response_id for turn in turns] == [f"r{n}" for n in range(len(parents))]


def test_a_fault_or_an_unknown_response_gives_no_tokens():
    with pytest.raises(MeshError, match="'r9' is not in"):
        claim(trace_of([None]), [["r9"]])
    with pytest.raises(MeshError, match="engine down"):
        claim(trace_of([None], fault={"type": "t", "message": "engine down", "server": "m", "retryable": True}), [None])
