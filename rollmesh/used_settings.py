"""Which settings a command or a function reads. It refuses any other that its caller gives."""

import dataclasses
from collections.abc import Collection, Iterable
from typing import Any

from pydantic import BaseModel

from ng_core.config import settings
from ng_core.config.interpolate import variables_used
from ng_core.config.load import MeshConfig
from ng_core.config.tree import Problem
from ng_core.datasets.options import DatasetOptions

# A model of settings, or one setting's name.
Group = type[BaseModel] | str

LAUNCHING: tuple[Group, ...] = (settings.LoadSettings, settings.LaunchSettings)
COLLECTING: tuple[Group, ...] = (settings.CollectSettings, DatasetOptions, *LAUNCHING)
TRAINING: tuple[Group, ...] = (settings.TrainSettings, settings.RunSettings, DatasetOptions, *LAUNCHING)
_REVIEWING = ("review_name", "overwrite", "num_samples_in_parallel", "max_cost")
_ALSO_IN_REVIEWS = ("output_jsonl_fpath", "max_attempts", "max_consecutive_failures", "resume_from_cache")
# Of each pair, a command's help lists only the first.
REVERIFYING: tuple[Group, ...] = (*_REVIEWING, "limit", "by", *LAUNCHING)
ALSO_REVERIFYING: tuple[Group, ...] = (*_ALSO_IN_REVIEWS, DatasetOptions, "input_jsonl_fpath", "agent_name")
AUDITING: tuple[Group, ...] = ("audit", *_REVIEWING, *LAUNCHING)
ALSO_AUDITING: tuple[Group, ...] = (*_ALSO_IN_REVIEWS, "seed")
EXPORTING: tuple[Group, ...] = (settings.ExportSettings, "overwrite")
ALSO_EXPORTING: tuple[Group, ...] = ("input_jsonl_fpath", "output_jsonl_fpath", "max_body_bytes")

# Collecting and training have different settings for the same purpose.
_COUNTERPARTS = {
    "input_jsonl_fpath": "train_fpath",
    "output_jsonl_fpath": "output_dir",
    "train_fpath": "input_jsonl_fpath",
    "validation_fpath": "input_jsonl_fpath",
}


def names_in(groups: Iterable[Group]) -> list[str]:
    names: list[str] = []
    for group in groups:
        names += [group] if isinstance(group, str) else group.model_fields
    return list(dict.fromkeys(names))


def typed_settings(config: MeshConfig) -> dict[str, Any]:
    """Return the settings that the caller gave. Those in a config file may be meant for another command."""
    members = config.tree.members
    return {name: value for name, value in config.settings if name in members and members[name].origin.file is None}


def refusing_unused(config: MeshConfig, program: str, reads: Collection[str], *, may_attach: bool) -> MeshConfig:
    """A file may hold the settings of several programs, but one that the caller gives is meant for this one."""
    used = {*reads, *variables_used(config.tree.plain())}
    if not may_attach:
        for spec in config.servers.values():
            used.update(spec.config_type.shared_settings)
            if spec.kind == "trainer_server":
                used.add("agent_name")
    unused = [
        Problem(node.origin, (name,), _why_unused(name, program, reads))
        for name, node in config.tree.members.items()
        if name in settings.Settings.model_fields and name not in used and node.origin.file is None
    ]
    return dataclasses.replace(config, problems=config.problems + unused)


def _why_unused(name: str, program: str, reads: Collection[str]) -> str:
    meant = _COUNTERPARTS.get(name)
    runs_rollouts = "num_samples_in_parallel" in reads
    hint = f"; did you mean '{meant}'?" if runs_rollouts and meant in reads else ""
    return f"{program} does not use this setting{hint}"
