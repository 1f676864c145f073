"""A merged config as one file, which means the same although it has lost its layers and the places of its files."""

import contextlib
import copy
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ng_core.config.kinds import FOLDERS
from ng_core.config.load import MeshConfig
from ng_core.config.paths import PACKAGE_ROOT, SHIPPED_CONFIGS, find_path
from ng_core.config.servers import ServerSpec
from ng_core.config.settings import Settings
from ng_core.config.tree import KeyPath, Origin, leaves, map_leaves
from ng_core.jsontext import Json
from ng_core.protocol.errors import dotted
from ng_core.scrubbing import MASK

_DATASET_SETTINGS = ("input_jsonl_fpath", "train_fpath", "validation_fpath")


def loadable_dump(config: MeshConfig) -> Json:
    """Return what `ng_dump_config` prints for a valid config."""
    tree = copy.deepcopy(config.public)
    for name in ("explain", "max_config_bytes", "from_dump"):
        tree.pop(name, None)
    for spec in config.servers.values():
        drop_weaker_spellings(block_of(tree, spec), spec)
    for place, file, member in named_files(config):
        written = str(value_at(tree, place)).removesuffix(member)
        if find_path(written, Origin()) != file.resolve() and MASK not in written:
            set_at(tree, place, (shipped_name(file) or str(file)) + member)
    for spec in config.servers.values():
        # Within one file, a setting would win over the field.
        block = block_of(tree, spec)
        tree |= {name: block[name] for name in spec.config_type.shared_settings if name in tree and name in block}
    settle_placement(tree, config)
    _unpin_auto(tree, config)

    variables = [key for key in tree if key not in config.servers and key not in Settings.model_fields]
    written_tree = config.tree.plain()
    masked = [
        dotted((place[0], *place[3:]) if place[0] in config.servers else place)
        for place, value in leaves(tree)
        if place[0] not in variables and MASK in str(value) and value != value_at(written_tree, place)
    ]
    notes = {name: listed for name, listed in (("variables", variables), ("masked", masked)) if listed}
    literal: Json = map_leaves(tree, lambda _, value: escaped(value) if isinstance(value, str) else value)
    return literal | ({"from_dump": notes} if notes else {})


def named_files(config: MeshConfig) -> Iterator[tuple[KeyPath, Path, str]]:
    """Yield each place in the tree that names a file, with that file and any `:name` after it."""
    for spec in config.servers.values():
        for field, found in spec.found_paths.items():
            file, colon, member = found.rpartition(":") if ".py:" in found else (found, "", "")
            if spec.path(*field)[3] in block_of(config.public, spec):
                yield spec.path(*field), Path(file), colon + member
        if spec.source and spec.source.file:
            class_name = spec.source.class_name
            yield spec.path("entrypoint"), Path(spec.source.file), f":{class_name}" if class_name else ""
    for name in _DATASET_SETTINGS:
        written = getattr(config.settings, name)
        if written and (dataset := find_path(written, config.tree.origin_at((name,)))):
            yield (name,), dataset, ""
    for index, written in enumerate(config.settings.import_paths):
        if folder := find_path(written, config.tree.origin_at(("import_paths",))):
            yield ("import_paths", index), folder, ""


def shipped_name(file: Path) -> str | None:
    """Return the name by which any installation finds a file that comes with Rollmesh."""
    if file.is_relative_to(SHIPPED_CONFIGS):
        return str("configs" / file.relative_to(SHIPPED_CONFIGS))
    is_shipped = any(file.is_relative_to(PACKAGE_ROOT / folder) for folder in FOLDERS.values())
    return str(file.relative_to(PACKAGE_ROOT)) if is_shipped else None


def block_of(tree: Json, spec: ServerSpec) -> Json:
    fields: Json = tree[spec.key][spec.kind][spec.implementation]
    return fields


def drop_weaker_spellings(block: Json, spec: ServerSpec) -> None:
    """Of a field that layers have set under two names, only the name that won stays."""
    aliases = spec.config_type.aliases | ({} if "num_workers" in spec.fields else {"num_workers": "replicas"})
    for name in list(block):
        field = aliases.get(name, name)
        winner = spec.written_as.get(field, field)
        if winner != name and winner in block:
            del block[name]


def settle_placement(tree: Json, config: MeshConfig) -> None:
    """A server that two layers have placed keeps the stronger one's ranks."""
    entries = config.settings.cluster.component_placement
    layer = {entry: config.tree.origin_at(("cluster", "component_placement", entry)).rank for entry in entries}
    weakest_first = sorted(entries, key=layer.__getitem__)
    names = [(name.strip(), entries[entry].shortest_form()) for entry in weakest_first for name in entry.split(",")]
    if len(dict(names)) < len(names):
        tree["cluster"]["component_placement"] = dict(names)


def _unpin_auto(tree: Json, config: MeshConfig) -> None:
    """The numbers that `auto` has chosen would pass for the user's, and then no GPU could move."""
    plan = config.placement
    if not (plan and plan.auto):
        return
    for key in (plan.auto.trainer, plan.auto.sampler):
        spec = config.servers[key]
        for name in plan.servers[key].fields.keys() - spec.written_as.keys():
            block_of(tree, spec).pop(name, None)


def escaped(text: str) -> str:
    """Return text that interpolation turns back into this."""
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", text)


def value_at(tree: Any, place: KeyPath) -> Any:
    """Return None where there is no such place."""
    with contextlib.suppress(LookupError, TypeError):
        for key in place:
            tree = tree[key]
        return tree
    return None


def set_at(tree: Json, place: KeyPath, value: Any) -> None:
    """A place whose block the tree lacks is passed over."""
    with contextlib.suppress(LookupError, TypeError):
        value_at(tree, place[:-1])[place[-1]] = value
