"""What a collection saves beside its rollouts: `X_code/`, `X_run_config.yaml`, and its provenance."""

import os
from pathlib import Path

from ng_core.client.directory import ServerInstance, reached_from
from ng_core.config.load import MeshConfig
from ng_core.config.tree import KeyPath
from rollmesh.collect.files import RunFiles
from rollmesh.collect.plan import Plan
from rollmesh.handover.bundle import Bundle, Recipe
from rollmesh.handover.datasets import absolute_pattern
from rollmesh.used_settings import COLLECTING, names_in


def bundle_of_collection(
    config: MeshConfig, instances: list[ServerInstance], plan: Plan, files: RunFiles, *, samples: bool
) -> Bundle:
    """Only a collection that samples on servers of its own has a config that would run it again."""
    if not (config.servers and samples):
        return Bundle(config, plan.servers, files.code, None)
    by_key = {instance.process_name: instance for instance in instances}
    # Further rows of a mixed dataset may go to any of its agents, and a placement may name any server.
    agents = [*plan.called, *(plan.router.agents if plan.router else ())]
    reached = {key for agent in agents for key in reached_from(agent, instances)}
    keys = [key for key in config.servers if key in reached or config.placement]

    output = files.rollouts.parent.resolve() / files.rollouts.name
    dataset = Path(plan.source).resolve() if os.path.exists(plan.source) else absolute_pattern(plan.source)
    changes: dict[KeyPath, object] = {
        ("input_jsonl_fpath",): dataset or plan.source,
        ("dataset_split",): plan.settings.dataset_split,
        ("num_repeats",): plan.repeats,
        ("output_dir",): output.parent,
        ("output_jsonl_fpath",): None if output.name == "rollouts.jsonl" else output,
    }
    datasets = [dataset] if dataset else []
    recipe = Recipe("ng_collect_rollouts", files.run_config, keys, names_in(COLLECTING), changes, datasets)
    return Bundle(config, {key: by_key[key] for key in keys}, files.code, recipe)
