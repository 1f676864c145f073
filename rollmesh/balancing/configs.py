"""A running config under each of `auto`'s splits. Its files are not read again, because they may have been edited."""

from dataclasses import replace

from pydantic import ValidationError

from ng_core.config.load import MeshConfig
from ng_core.config.placement import Auto, Plan
from ng_core.config.splits import Split


def configs_by_split(config: MeshConfig, plan: Plan, auto: Auto) -> dict[Split, MeshConfig]:
    """A split is left out if it does not go with the servers' other fields."""
    configs = {}
    for layout in auto.layouts:
        if placed := _placed_by(config, plan.with_split(layout.split), (auto.trainer, auto.sampler)):
            configs[layout.split] = placed
    return configs | {auto.split: config}


def _placed_by(config: MeshConfig, plan: Plan, keys: tuple[str, str]) -> MeshConfig | None:
    servers = dict(config.servers)
    for key in keys:
        spec = servers[key]
        fields = spec.fields | plan.servers[key].fields
        try:
            servers[key] = replace(spec, fields=fields, config=spec.config_type.model_validate(fields))
        except ValidationError:
            return None
    valid = {key: spec.valid for key, spec in servers.items()}
    if any(any(valid[key].conflicts(valid)) for key in keys):
        return None
    trainer, sampler = (plan.servers[key] for key in keys)
    needs_one_node = valid[keys[0]].training_setup().weight_sync == "memory"
    if needs_one_node and any(slot.node != trainer.slots[0].node for slot in sampler.slots):
        return None
    return replace(config, servers=servers, placement=plan)
