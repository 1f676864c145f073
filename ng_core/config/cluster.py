"""Gather what placement needs from the config, this machine and a checking run, and report what it refuses."""

import contextlib
import os
from pathlib import Path

from ng_core.config.capabilities import TrainingSetup
from ng_core.config.cluster_settings import AUTO, ClusterSettings
from ng_core.config.devices import Cluster, Impossible
from ng_core.config.fitting import Component
from ng_core.config.moves import read_moves
from ng_core.config.placement import Plan, make_plan
from ng_core.config.servers import ServerSpec
from ng_core.config.splits import Split, Times
from ng_core.config.tree import Node, Problem
from ng_core.jsontext import loads

_PATH = ("cluster", "component_placement")
GROUPS_PATH = ("cluster", "node_groups")


def visible_gpus() -> list[str]:
    """The names that ranks on this machine stand for."""
    if (listed := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return [name for name in listed.replace(" ", "").split(",") if name not in ("", "-1")]
    return [str(index) for index, _ in enumerate(Path("/dev").glob("nvidia[0-9]*"))]


def plan_cluster(
    settings: ClusterSettings, servers: dict[str, ServerSpec], tree: Node, problems: list[Problem]
) -> Plan | None:
    def report(entry: str | None, message: str, *, warning: bool = False) -> None:
        path = (*_PATH, entry) if entry else _PATH
        problems.append(Problem(tree.origin_at(path), path, message, warning))

    written = settings.component_placement
    entries: dict[str, str] = {}
    # `a,b` and `a` are different keys to the merge, so here the stronger layer takes `a`.
    layer = {entry: tree.origin_at((*_PATH, entry)).rank for entry in written}
    for entry in sorted(written, key=layer.__getitem__):
        for name in map(str.strip, entry.split(",")):
            if name in entries and layer[entries[name]] == layer[entry]:
                report(entry, f"'{name}' is placed twice")
            entries[name] = entry
    placements = {name: written[entry] for name, entry in entries.items()}

    roles = _roles(servers)
    training = servers[roles["actor"][0]].valid.training_setup() if roles["actor"] else TrainingSetup()
    is_automatic = any(entry.placement == AUTO for entry in placements.values())
    times, earlier = _what_is_known(training) if is_automatic else (None, None)
    gpus = len(visible_gpus()) if settings.n_gpus_per_node is None else settings.n_gpus_per_node
    try:
        cluster = Cluster.of(settings.n_nodes, gpus, settings.node_groups)
    except Impossible as error:
        problems.append(Problem(tree.origin_at(GROUPS_PATH), GROUPS_PATH, str(error)))
        return None
    components = {key: _component(spec) for key, spec in servers.items()}
    if cluster.has_gpus:
        for name, entry in entries.items():
            keys = [name] if name in servers else roles.get(name, [])
            for key in keys:
                _drop_weaker_counts(components[key], servers[key], tree, layer[entry])
    try:
        plan = make_plan(placements, cluster, components, roles, times, earlier)
    except Impossible as error:
        entry = entries[error.name]
        report(entry, f"{error.name}: {error}" if "," in entry else str(error))
        return None
    for key, spec in servers.items():
        engines = spec.valid.engine_setup()
        wants_gpu = (engines and engines.launched) or spec.valid.compute_device() != "cpu"
        if cluster.has_gpus and wants_gpu and key not in plan.servers and not spec.valid.url:
            report(None, f"'{key}' is not placed, so it sees no GPU", warning=True)
        if engines and engines.names_gpus and key in plan.servers and plan.servers[key].slots[0].gpus:
            report(None, f"'{key}' is placed, but its engine_env sets CUDA_VISIBLE_DEVICES; remove one of the two")
    for role in sorted((roles.keys() & entries.keys()) - servers.keys()):
        for key in roles[role]:
            if key in entries and layer[entries[key]] < layer[entries[role]]:
                report(entries[role], f"this does not move '{key}', whose key wins over a role; use that", warning=True)
    if training.weight_sync == "memory" and _samples_on_another_node(plan, roles["actor"][0], training.policy):
        report(None, "the policy is on another node than the trainer, where `weight_sync: memory` can't reach it")
    return plan


def _what_is_known(training: TrainingSetup) -> tuple[Times | None, Split | None]:
    """Return the times of the run's check, and the split to which the run has last moved."""
    if not training.folder or training.only_checks:
        return None, None
    moves = [] if training.overwrites else read_moves(training.folder)
    return _times(training.folder / "check" / "metrics.jsonl"), moves[-1].target if moves else None


def _samples_on_another_node(plan: Plan, trainer: str, policy: str | None) -> bool:
    """The trainer's first rank shares the weights, so its further nodes don't count."""
    if not (trainer in plan.servers and policy and policy in plan.servers):
        return False
    return any(slot.node != plan.servers[trainer].slots[0].node for slot in plan.servers[policy].slots)


def _drop_weaker_counts(component: Component, spec: ServerSpec, tree: Node, placement_layer: int) -> None:
    """A placement in a stronger layer replaces a recipe's own numbers."""
    for count in {"ranks": ("ranks", "nodes"), "engines": ("engines",)}.get(component.counts, ()):
        if tree.origin_at(spec.path(count)).rank < placement_layer:
            component.given.pop(count, None)
            # A saved config has only one layer, in which the number would hold again.
            spec.written_as.pop(count, None)


def _roles(servers: dict[str, ServerSpec]) -> dict[str, list[str]]:
    """The servers that RLinf's names for its workers stand for."""

    def of_kind(kind: str) -> list[str]:
        return [key for key, spec in servers.items() if spec.kind == kind and not spec.valid.url]

    def models_of(callers: list[str]) -> list[str]:
        return [key for key in of_kind("responses_api_models") if any(key in servers[c].references for c in callers)]

    trainers = of_kind("trainer_server")
    environments = of_kind("resources_servers")
    policies = models_of(trainers or of_kind("responses_api_agents"))
    judges = [key for key in models_of(environments) if key not in policies]
    return {
        "actor": trainers,
        "inference": trainers,
        "rollout": policies,
        "reward": judges or environments,
        "env": environments,
        "agent": of_kind("responses_api_agents"),
    }


def _component(spec: ServerSpec) -> Component:
    config = spec.valid
    given = {name: value for name, value in config.field_values().items() if name in spec.fields and value is not None}
    has_url = bool(config.url)
    if spec.kind == "trainer_server":
        return Component("ranks", given, runs_elsewhere=has_url, rank_multiple=config.training_setup().rank_multiple)
    if engines := config.engine_setup():
        return Component("engines", given, runs_elsewhere=has_url or not engines.launched)
    return Component("replicas", given, runs_elsewhere=has_url)


def _times(metrics: Path) -> Times | None:
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        row = loads(metrics.read_bytes().splitlines()[-1])
        return Times(float(row["sample_seconds"]), float(row["update_seconds"]))
    return None
