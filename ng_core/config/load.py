"""A command's or a Python call's arguments in, a validated config out. Dump and launch both come through here."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from pydantic import ValidationError

from ng_core.config.expansion import interpolated_bytes
from ng_core.config.implementations import built_ins
from ng_core.config.interpolate import resolve, variables_used
from ng_core.config.layers import Layers, Redefinition
from ng_core.config.model_errors import explain, foreign_feature
from ng_core.config.overrides import Override, parse_override
from ng_core.config.pickled_class import GivenClass
from ng_core.config.schema import AgentRef
from ng_core.config.secrets import hide_secrets, is_secret_name
from ng_core.config.servers import ServerSpec, ServerValidator, is_server_block
from ng_core.config.settings import POLICY_VARIABLES, LoadSettings, Settings
from ng_core.config.tree import KeyPath, MissingServer, Node, Problem, Unreadable, leaves, map_leaves, server_of
from ng_core.jsontext import Json
from ng_core.protocol.errors import UsageError, dotted, nearest
from ng_core.scrubbing import MASK, Scrubber

if TYPE_CHECKING:
    from ng_core.config.placement import Plan


@dataclass(frozen=True)
class MeshConfig:
    """Usable only if `errors` is empty; `public` always holds what merged."""

    settings: Settings
    servers: dict[str, ServerSpec]
    # The resolved tree without secrets, and the tree as written, for origins.
    public: Json
    tree: Node
    scrub: Scrubber
    problems: list[Problem]
    # None without a `cluster.component_placement`.
    placement: "Plan | None"

    @property
    def errors(self) -> list[Problem]:
        return [problem for problem in self.problems if not problem.warning]


def load_config(
    arguments: Sequence[str | Override],
    *,
    classes: Mapping[str, GivenClass] | None = None,
    may_attach: bool = False,
    samples: bool = True,
) -> MeshConfig:
    """`may_attach` is for a client's command, which starts no trainer and so minds no setting that would rule one out.

    Without a config file, it leaves server blocks in `env.yaml` to the mesh that is running. `classes` has the
    code of the servers that no file defines, by their keys.
    """
    problems: list[Problem] = []
    overrides = _parse(arguments, problems)
    limits = _limits(overrides)
    layers, tree = _stack(overrides, limits, problems)
    if sum((sizes := interpolated_bytes(tree.plain())).values()) > limits.max_config_bytes:
        largest = max(sizes, key=sizes.__getitem__)
        message = f"makes the config grow by over {limits.max_config_bytes} bytes (max_config_bytes)"
        problems.append(Problem(tree.origin_at(largest), largest, message))
        tree = Node({}, tree.origin)
    # What a lost file defined would show up again as missing references and unset variables.
    complete = not problems
    has_own_servers = any(isinstance(a, Override) and server_of(Node.of(a.value, tree.origin)) for a in arguments)
    if may_attach and layers.files.keys() <= {layers.env_file} and not has_own_servers:
        kept = {key: block for key, block in tree.members.items() if not (block.origin.file and server_of(block))}
        tree = Node(kept, tree.origin)

    written = tree.plain()
    resolved, unresolved = resolve(written)
    used = variables_used(written)
    blocks = {key: Node.of(value, tree.origin) for key, value in resolved.items() if key not in Settings.model_fields}
    keys = [key for key, block in blocks.items() if server_of(block) or (key not in used and is_server_block(block))]

    found: list[Problem] = []
    validator = ServerValidator(tree, resolved, found, classes or {}, samples=samples)
    servers = validator.validate(keys)
    written |= validator.companions
    settings = _settings(tree, resolved, found)
    placement = _place(settings, servers, validator) if complete and len(servers) == len(keys) else None
    if not settings.cluster.component_placement or placement:
        problems += _engines_on_the_same_gpus(tree, servers, placement)
    if not may_attach:
        validator.fill_policies(servers)
    validator.check_conflicts(servers, trains=not may_attach)
    unresolved |= _unset_values(resolved, servers)
    unresolved |= _masked_values(resolved, servers, settings)
    # A value that failed to resolve is reported as that, not again as a bad value.
    failed = {_short(path, servers): message for path, message in unresolved.items()}
    problems += [Problem(tree.origin_at(path), _short(path, servers), text) for path, text in unresolved.items()]
    problems += [p for p in found if p.path not in failed and (complete or not isinstance(p, MissingServer))]
    problems += _port_clashes(tree, servers, settings)
    problems += filter(None, (_redefined(item, servers) for item in layers.redefinitions))
    fallbacks = [
        value for spec in servers.values() for name, value in spec.fields.items() if name not in spec.written_as
    ]
    used |= {name for name in POLICY_VARIABLES if name in resolved and resolved[name] in fallbacks}
    used |= {name for name in settings.from_dump.variables if tree.origin_at((name,)).file}
    for key in resolved:
        if complete and key not in {*keys, *used, *Settings.model_fields}:
            in_env_file = tree.members[key].origin.file == layers.env_file
            problems += _stray_key(key, tree, [*keys, *used], in_env_file, attached=may_attach and not servers)

    public, secrets = hide_secrets(written, resolved, servers.values())
    scrub = Scrubber({*secrets, os.environ.get("NG_MESH_TOKEN", "")})
    _show_fallbacks(public, servers)
    public = map_leaves(public, lambda _, value: scrub(value) if isinstance(value, str) else value)
    return MeshConfig(settings, servers, public, tree, scrub, problems, placement)


def _parse(arguments: Sequence[str | Override], problems: list[Problem]) -> list[Override]:
    overrides = []
    for argument in arguments:
        if isinstance(argument, Override):
            overrides.append(argument)
            continue
        try:
            overrides.append(parse_override(argument))
        except Unreadable as error:
            problems.append(error.problem)
            if "=" not in argument:
                break  # The next word may be its value, and a secret.
    return overrides


def _stack(overrides: list[Override], limits: LoadSettings, problems: list[Problem]) -> tuple[Layers, Node]:
    """Any layer may name NeMo Gym's interpreter. That changes which files are meant, so they are then read again."""
    layers = Layers(limits.max_config_bytes, limits.max_nesting)
    tree = layers.stack(overrides)
    named = tree.members.get("nemo_gym_python")
    if named is None or named.value is None:
        problems += layers.problems
        return layers, tree

    from ng_core.config.nemo_gym.blocks import adapt
    from ng_core.config.nemo_gym.package import SETTING, find_package

    variables = {key: block.value for key, block in tree.members.items() if isinstance(block.value, str)}
    small = {key: value for key, value in variables.items() if key == SETTING or "${" not in value}
    python = str(resolve(small)[0].get(SETTING, named.plain()))
    try:
        package = find_package(python, named.origin.file.parent if named.origin.file else None)
    except UsageError as error:
        problems.append(Problem(named.origin, (SETTING,), str(error)))
        return layers, tree
    layers = Layers(limits.max_config_bytes, limits.max_nesting, package.find)
    tree = layers.stack(overrides)
    problems += layers.problems
    return layers, adapt(tree, package, problems)


def _limits(overrides: list[Override]) -> LoadSettings:
    """The limits on config files can't come from those files. A bad value is reported with the other settings."""
    given = {o.path[0]: o.value for o in overrides if o.path in (("max_config_bytes",), ("max_nesting",))}
    try:
        return LoadSettings.model_validate(given)
    except ValidationError:
        return LoadSettings()


def _settings(tree: Node, resolved: Json, problems: list[Problem]) -> Settings:
    given = {key: value for key, value in resolved.items() if key in Settings.model_fields}
    if "max_config_bytes" in given and (origin := tree.origin_at(("max_config_bytes",))).file:
        problems.append(Problem(origin, ("max_config_bytes",), "takes effect on the command line only"))
    try:
        return Settings.model_validate(given)
    except ValidationError as error:
        for path, message in explain(error, Settings):
            if path and server_of(tree.members.get(str(path[0]))):
                message = "is the name of a setting; give this server another key"
            problems.append(Problem(tree.origin_at(path), path, message))
        return Settings()


def _place(settings: Settings, servers: dict[str, ServerSpec], validator: ServerValidator) -> "Plan | None":
    if not (settings.cluster.component_placement and servers and all(spec.config for spec in servers.values())):
        return None
    from ng_core.config.cluster import plan_cluster

    plan = plan_cluster(settings.cluster, servers, validator.tree, validator.problems)
    for key, placed in plan.servers.items() if plan else ():
        validator.fill(servers[key], placed.fields)
    return plan


def _engines_on_the_same_gpus(tree: Node, servers: dict[str, ServerSpec], plan: "Plan | None") -> list[Problem]:
    """Only a placement gives each replica of a model server devices for engines of its own."""
    message = "would each launch engines on the same GPUs; set `engines`, or place the server on several nodes"
    problems = []
    for key, spec in servers.items():
        is_placed = plan and key in plan.servers
        if spec.config and spec.config.replicas > 1 and spec.config.engine_setup() and not is_placed:
            problems.append(Problem(tree.origin_at(spec.path("replicas")), (key, "replicas"), message))
    return problems


def _short(path: KeyPath, servers: dict[str, ServerSpec]) -> KeyPath:
    return (path[0], *path[3:]) if path[0] in servers else path


def _unset_values(resolved: Json, servers: dict[str, ServerSpec]) -> dict[KeyPath, str]:
    unset = [spec.path(*path) for spec in servers.values() for path, value in leaves(spec.fields) if value == "???"]
    unset += [path for path, value in leaves(resolved) if value == "???" and path[0] in Settings.model_fields]
    return dict.fromkeys(unset, "is still '???'; give it a value")


def _masked_values(resolved: Json, servers: dict[str, ServerSpec], settings: Settings) -> dict[KeyPath, str]:
    """A dump's `***` must never be sent as a key."""
    values = [(spec.path(*path), value) for spec in servers.values() for path, value in leaves(spec.fields)]
    values += [(path, value) for path, value in leaves(resolved) if path[0] in Settings.model_fields]
    masked = [
        path
        for path, value in values
        if MASK in str(value) and dotted(_short(path, servers)) in settings.from_dump.masked
    ]
    return dict.fromkeys(masked, f"has {MASK} for a secret; give this value again, in env.yaml or on the command line")


def _port_clashes(tree: Node, servers: dict[str, ServerSpec], settings: Settings) -> list[Problem]:
    """Servers that each name their own machine may share a port number."""
    problems = []
    head = settings.head_server
    taken = [("the head server", head.host or settings.default_host, (head.url,) if head.url else (), {head.port})]
    for spec in servers.values():
        if (config := spec.config) and config.port and not config.url:
            host = config.host or settings.default_host
            ports = set(range(config.port, config.port + config.replicas))
            for owner, other_host, other_urls, other_ports in taken:
                apart = config.public_url and other_urls and not set(config.public_url) & set(other_urls)
                overlap = host == other_host or {host, other_host} & {"0.0.0.0", "::", "localhost"}
                if overlap and not apart and (shared := ports & other_ports):
                    message = f"port {min(shared)} is also used by {owner}"
                    problems.append(Problem(tree.origin_at(spec.path("port")), (spec.key, "port"), message))
            taken.append((f"'{spec.key}'", host, tuple(config.public_url), ports))  # type: ignore[arg-type]
    return problems


def _redefined(item: Redefinition, servers: dict[str, ServerSpec]) -> Problem | None:
    """A block that could stand alone redefines the server; one that lacks a required field only adjusts it."""
    first = server_of(item.first)
    second = server_of(item.second)
    spec = servers.get(item.key)
    assert first and second
    outcome = "no field is kept from the first"
    if first[1] == second[1]:
        if not spec:
            return None
        model = spec.config_type
        given = {model.aliases.get(name, name) for name in second[2].members}
        if any(info.is_required() and name not in given for name, info in model.model_fields.items()):
            return None
        if kept := [name for name in first[2].members if model.aliases.get(name, name) not in given]:
            outcome = f"kept from the first: {', '.join(kept)}"
    message = f"is also defined in {item.first.origin}; {outcome}. If these are two servers, give each its own key"
    return Problem(item.second.origin, (item.key,), message, warning=True)


def _stray_key(key: str, tree: Node, known: list[str], in_env_file: bool, *, attached: bool) -> list[Problem]:
    """A top-level key that is no server, no setting and no variable in use."""
    block = tree.members[key]
    if in_env_file:
        # It may hold anything, but a misspelt policy_base_url would send the key to OpenAI.
        match = None if key in POLICY_VARIABLES else nearest(key, POLICY_VARIABLES, cutoff=0.9)
        is_misspelt = match and match not in tree.members
        return [Problem(block.origin, (key,), f"is not used; did you mean '{match}'?")] if is_misspelt else []
    if refusal := foreign_feature(key, block.plain()):
        return [Problem(block.origin, (key,), refusal)]
    if block.members and key in built_ins(AgentRef.kind):
        nested = f"\n  my_agent:\n    {AgentRef.kind}:\n      {key}:\n        {next(iter(block.members))}: ..."
        return [Problem(block.origin, (key,), f"is an implementation; nest it under a key and its kind:{nested}")]
    if attached and (block.members or key in POLICY_VARIABLES):
        message = "is not a setting, and a mesh that is already running can't be changed; pass this to ng_run"
    elif key in POLICY_VARIABLES:
        message = (
            "no model block reads it; add a hosted model's config, or set a field as in +policy_model.model_name=..."
        )
    else:
        match = nearest(key, [*Settings.model_fields, *POLICY_VARIABLES, *known])
        message = "is not a setting or a server, and nothing interpolates it" + (
            f"; did you mean '{match}'?" if match else ""
        )
    # A file may hold a spare variable. One that is all but a real name was meant to change the run.
    real_names = [*Settings.model_fields, *POLICY_VARIABLES, *(known if block.members else ())]
    is_spare = block.origin.file is not None and not nearest(key, real_names, cutoff=0.85)
    return [Problem(block.origin, (key,), message, warning=is_spare)]


def _show_fallbacks(public: Json, servers: dict[str, ServerSpec]) -> None:
    for spec in servers.values():
        block: Any = public[spec.key].get(spec.kind) if isinstance(public[spec.key], dict) else None
        if isinstance(block, dict):
            for name, value in spec.fields.items():
                if spec.config and name not in spec.written_as:
                    block[spec.implementation][name] = MASK if is_secret_name(name) else value
