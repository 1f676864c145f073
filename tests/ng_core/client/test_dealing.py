"""How rollouts are dealt out to a sampler's replicas, and there to its engines."""

from collections import Counter

import pytest

from ng_core.client.directory import ServerInstance, directory
from ng_core.client.mesh import Mesh
from ng_core.config.settings import Settings
from ng_core.protocol.rollout import Rollout


@pytest.mark.parametrize("engines", [(2, 2), (1, 4), (6, 8, 8)])
def test_every_engine_gets_as_many_rollouts(engines):
    known = {"process_name": "model", "server_type": "responses_api_models", "name": "sglang_model"}
    replicas = [ServerInstance(**known, replica=replica, engines=count) for replica, count in enumerate(engines)]
    mesh = Mesh(directory(Settings(), instances=replicas))
    counts = Counter()
    for number in range(200 * sum(engines)):
        rollout = Rollout(f"run.{number}")
        replica = mesh.replica_for("model", rollout)
        counts[replica.replica, rollout.replica(replica.engines)] += 1
    assert len(counts) == sum(engines)
    assert 140 < min(counts.values()) <= max(counts.values()) < 260
