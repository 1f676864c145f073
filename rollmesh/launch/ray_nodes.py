"""Which of Ray's machines can be the nodes of a plan."""

import asyncio
import os
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from ng_core.config.cluster_settings import NODE_RANK_VARIABLE
from ng_core.config.devices import Cluster, Slot
from ng_core.protocol.errors import RunError, UsageError
from rollmesh.launch.ray_cluster import Need, live_nodes, usable_nodes


async def needs_of(cluster: Cluster, slots: list[Slot], timeout: float) -> dict[int, Need]:
    """Node groups name particular machines. Without them all nodes are alike, and Ray may take any."""
    nodes = sorted({slot.node for slot in slots})
    if not cluster.groups or cluster.nodes == 1:
        gpus = cluster.gpus_on(0)
        if (found := sum(node.get("GPU", 0) >= gpus for node in live_nodes())) < cluster.nodes:
            raise UsageError(
                f"the placement is for {cluster}, but Ray has {found} such (cluster.n_nodes, cluster.n_gpus_per_node)"
            )
        return dict.fromkeys(nodes, Need(gpus))

    machines = await _machines_by_number(timeout)
    needs = {}
    for node in nodes:
        if not (machine := machines.get(str(node))):
            raise UsageError(
                f"cluster.node_groups needs node {node}, but no Ray node that offers CPUs has "
                f"{NODE_RANK_VARIABLE}={node}; set that on each machine before `ray start`"
            )
        address = machine["NodeManagerAddress"]
        gpus = cluster.gpus_on(node) if any(slot.gpus for slot in slots if slot.node == node) else 0
        if (found := int(machine["Resources"].get("GPU", 0))) < gpus:
            raise UsageError(
                f"node {node}, at {address}, has {found} GPUs, not {gpus}; set its group's n_gpus_per_node"
            )
        needs[node] = Need(gpus, address)
    return needs


async def _machines_by_number(timeout: float) -> dict[str, dict[str, Any]]:
    machines = usable_nodes()
    # A lambda travels whole, so a node needs no Rollmesh to answer.
    read = ray.remote(num_cpus=0)(lambda name: os.environ.get(name, "").strip())
    strategies = (NodeAffinitySchedulingStrategy(machine["NodeID"], soft=False) for machine in machines)
    calls = [read.options(scheduling_strategy=strategy).remote(NODE_RANK_VARIABLE) for strategy in strategies]
    try:
        numbers = await asyncio.wait_for(asyncio.gather(*calls), timeout)
    except (RayError, TimeoutError) as error:
        raise RunError(f"a Ray node did not tell its {NODE_RANK_VARIABLE}: {type(error).__name__}") from None
    numbered: dict[str, dict[str, Any]] = {}
    for number, machine in zip(numbers, machines, strict=True):
        if number and (first := numbered.setdefault(number, machine)) is not machine:
            addresses = f"{first['NodeManagerAddress']} and {machine['NodeManagerAddress']}"
            raise UsageError(f"the Ray nodes at {addresses} both have {NODE_RANK_VARIABLE}={number}")
    return numbered
