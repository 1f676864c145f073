"""A recording's bulk, when its environments drop out at different steps."""

import numpy
import pytest

from agent_servers.embodied_agent.recording import Recording
from ng_core.protocol.episode import BulkRows
from ng_core.protocol.errors import MeshError


def test_the_bulk_is_what_a_whole_episode_would_hold():
    dice = numpy.random.default_rng(0)
    recording = Recording(3, None, for_training=True)
    for ends in ([True, False, False], [False, True], [True]):
        count = len(ends)
        seen = {"state": dice.random((count, 1)), "image.eye": dice.integers(0, 255, (count, 2, 2, 3), numpy.uint8)}
        chosen = {"logprob": dice.random((count, 2, 7)), "step": dice.integers(0, 9, count), "version": [0]}
        result = dict.fromkeys(("reward", "steps", "success"), numpy.ones(count))
        recording.add(seen, chosen, result | {"terminated": numpy.array(ends), "truncated": numpy.zeros(count, bool)})
    pairs = zip(recording.episode(None).trajectories, recording.episode("id").trajectories, strict=True)
    for index, (whole, light) in enumerate(pairs):
        assert light.payload.bulk.arrays.keys() == {"image.eye", "step"}
        for name, described in light.payload.bulk.arrays.items():
            expected = whole.payload.read()[name]
            assert (described.dtype, tuple(described.shape)) == (expected.dtype, expected.shape)
            rows = BulkRows(trajectory=index, name=name, first=0, count=len(expected))
            assert recording.bulk_rows(rows) == expected.tobytes()
    with pytest.raises(MeshError, match="no such rows"):
        recording.bulk_rows(BulkRows(trajectory=2, name="step", first=0, count=3))
