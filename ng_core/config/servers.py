"""Validate server blocks, one by one and then against each other."""

import os
import re
import shutil
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from ng_core.config.implementations import (
    NEMO_GYM_SERVER,
    MissingImport,
    ServerCode,
    built_ins,
    load_class,
    locate,
    missing_extras,
    modules_loaded_by,
)
from ng_core.config.import_paths import find_import_paths, forgetting_imports_from
from ng_core.config.kinds import FOLDERS, KIND_NAMES, Kind
from ng_core.config.model_errors import explain, nested_model
from ng_core.config.paths import find_path, not_found
from ng_core.config.pickled_class import GivenClass
from ng_core.config.schema import DefinitionError, File, OpaqueConfig, ServerConfig, ServerRef
from ng_core.config.tree import KeyPath, MissingServer, Node, Origin, Problem, like_a_kind, map_leaves, names_a_kind
from ng_core.hooks import Hooks
from ng_core.jsontext import Json
from ng_core.protocol.errors import UsageError, did_you_mean, nearest
from ng_core.scrubbing import MASK

_SHAPE = "a server is written as key, kind, implementation, fields"


@dataclass
class ServerSpec:
    """One server of the config. `config` is None while its block has errors."""

    key: str
    kind: Kind
    implementation: str
    # Its fields under their own names, with fallbacks filled in.
    fields: Json
    # For a field that was written under an alias, that alias.
    written_as: dict[str, str] = field(default_factory=dict)
    source: ServerCode | None = None
    config_type: type[ServerConfig] = OpaqueConfig
    # The user's own class did not check its fields, so their types are unknown.
    unread: bool = False
    # None if its class could not be loaded here.
    hooks: Hooks | None = None
    config: ServerConfig | None = None
    references: list[str] = field(default_factory=list)
    found_paths: dict[KeyPath, str] = field(default_factory=dict)
    # The user's modules that importing its entrypoint has loaded.
    loaded_modules: dict[str, Path] = field(default_factory=dict)
    missing_extras: list[str] = field(default_factory=list)

    @property
    def valid(self) -> ServerConfig:
        assert self.config is not None
        return self.config

    def path(self, *inner: str | int) -> KeyPath:
        """Where a field stands in the merged tree."""
        written = (self.written_as.get(str(inner[0]), inner[0]), *inner[1:]) if inner else ()
        return (self.key, self.kind, self.implementation, *written)

    def launch_fields(self) -> Json:
        """What the server's process validates again: the fields, with paths as they were found."""
        return dict(map_leaves(self.fields, self.found_paths.get))


def references_of(config: ServerConfig) -> dict[KeyPath, ServerRef]:
    """Return the references to other servers, each under the place of its field."""
    return {path: value for path, value in _typed_values(config) if isinstance(value, ServerRef)}


def is_server_block(block: Node) -> bool:
    """True also for a near miss, which must be reported and not taken for a variable."""
    implementations = {name for kind in FOLDERS for name in built_ins(kind)}
    second = [item for member in block.members.values() for item in member.members.items()]
    below = {name for name, _ in second} | {name for _, member in second for name in member.members}
    return names_a_kind(block) or "entrypoint" in below or bool(implementations & {*block.members, *dict(second)})


# The kinds whose `model_server` is a policy, which a command that samples nothing does without.
_SAMPLERS = ("responses_api_agents", "trainer_server")


class ServerValidator:
    def __init__(
        self, tree: Node, resolved: Json, problems: list[Problem], classes: Mapping[str, GivenClass], *, samples: bool
    ) -> None:
        self.tree = tree
        self.resolved = resolved
        self.problems = problems
        self._classes = classes
        self._samples = samples
        self.companions: Json = {}
        self._import_path = find_import_paths(tree, resolved, problems)

    def validate(self, keys: list[str]) -> dict[str, ServerSpec]:
        """The servers that others bring along are added to `keys`, the tree and the resolved blocks."""
        with forgetting_imports_from(self._import_path):
            return self._validate_each(keys)

    def _validate_each(self, keys: list[str]) -> dict[str, ServerSpec]:
        servers = {}
        loaded = []
        for key in keys:
            if spec := self._read_shape(key, self.resolved[key]):
                servers[key] = spec
                problems = len(self.problems)
                if self._load(spec):
                    self._check_fields(spec)
                    loaded.append(spec)
                if all(problem.warning for problem in self.problems[problems:]):
                    keys += [key for key in self._add_companions(spec) if key not in keys]
        for spec in loaded:
            self._check_references(spec, servers, keys)
        return servers

    def fill(self, spec: ServerSpec, fields: Json) -> None:
        """Add the fields that follow from the server's placement, or from its trainer."""
        for name in (name for name, value in fields.items() if spec.fields.get(name) != value):
            spec.fields[name] = fields[name]
            spec.written_as.pop(name, None)
        self._build(spec)

    def fill_policies(self, servers: dict[str, ServerSpec]) -> None:
        """Tell each model server that is trained how, because an engine must be launched for it."""
        trainers = [spec for spec in servers.values() if spec.kind == "trainer_server" and spec.config]
        for trainer in trainers:
            reference = dict(_references(trainer)).get(("model_server",))
            policy = servers.get(reference.name) if reference else None
            if policy and policy.config and (fields := policy.config.when_trained_by(trainer.valid.model_dump())):
                self.fill(policy, fields)

    def check_conflicts(self, servers: dict[str, ServerSpec], *, trains: bool) -> None:
        valid = {key: spec.config for key, spec in servers.items() if spec.config}
        for key in (key for key in valid if trains or servers[key].kind != "trainer_server"):
            for path, message in dict.fromkeys(valid[key].conflicts(valid)):
                self._error(servers[key].path(*path), message)

    def _error(self, path: KeyPath, message: str, kind: type[Problem] = Problem) -> None:
        # Messages use the short form of a path, which is also the one to type in an override.
        shown = (path[0], *path[3:]) if len(path) > 3 else path[:1]
        self.problems.append(kind(self.tree.origin_at(path), shown, message))

    def _read_shape(self, key: str, block: Json) -> ServerSpec | None:
        kinds = [name for name in block if name in KIND_NAMES]
        if not re.fullmatch(r"\w[\w-]*", key, re.ASCII):
            self._error((key,), "a server's key may hold only letters, digits, '_' and '-'")
        for name in block:
            if name == "environment_servers":
                self._error((key, name), "is a block of NeMo Gym's; to run its files, pass +nemo_gym_python=PATH")
            elif name not in KIND_NAMES and (kinds and not like_a_kind(name)):
                self._error((key, name), f"'{name}' is indented too little: {_SHAPE}")
            elif name not in KIND_NAMES:
                self._error((key, name), f"unknown kind '{name}'{did_you_mean(name, KIND_NAMES)} ({_SHAPE})")
        if len(kinds) > 1:
            self._error((key,), f"has more than one kind: {', '.join(kinds)}")
        if len(kinds) != 1:
            return None
        implementations = block[kinds[0]]
        if not isinstance(implementations, dict) or len(implementations) != 1:
            self._error((key, kinds[0]), f"needs exactly one implementation under {kinds[0]}: {_SHAPE}")
            return None
        [(name, fields)] = implementations.items()
        if not isinstance(fields, dict):
            self._error((key, kinds[0], name), f"'{name}' must be an implementation with its fields: {_SHAPE}")
            return None
        # NeMo Gym writes an unused optional reference as `name: ???`.
        fields = {k: v for k, v in fields.items() if not (isinstance(v, dict) and v.get("name") == "???")}
        return ServerSpec(key, KIND_NAMES[kinds[0]], name, fields)

    def _load(self, spec: ServerSpec) -> bool:
        """Find the implementation and its config class."""
        if given := self._classes.get(spec.key):
            return self._take_class(spec, given)
        entrypoint = spec.fields.get("entrypoint")
        python = spec.fields.get("python")
        elsewhere = bool(spec.fields.get("url"))
        where = spec.path("entrypoint") if entrypoint else spec.path()
        if python and not elsewhere and not self._find_interpreter(spec, str(python)):
            self._error(spec.path("python"), f"there is no interpreter at '{python}'")
        try:
            origin = self.tree.origin_at(where)
            if spec.kind == "resources_servers" and NEMO_GYM_SERVER in spec.fields:
                source = ServerCode(spec.kind, "nemo_gym")
            else:
                named = str(entrypoint) if entrypoint else None
                source = locate(spec.kind, spec.implementation, named, origin, self._import_path)
            spec.source = None if elsewhere else source
            spec.unread = bool(source.file)
            # Also for a server that runs elsewhere: its class may have meant `url` as a field of its own.
            implementation = load_class(source)
            spec.loaded_modules = modules_loaded_by.get(source.file or "", {})
            config_type = implementation.config_type()
            implementation.check_definition()
            spec.hooks = Hooks.of(implementation)
            if not elsewhere:
                spec.config_type = config_type
                spec.unread = False
        except UsageError as error:
            # Under another interpreter, the server's own process checks its fields.
            excused = (
                not isinstance(error, DefinitionError) if elsewhere else python and isinstance(error, MissingImport)
            )
            if not excused:
                self._error(where, str(error))
                return False
        return True

    def _take_class(self, spec: ServerSpec, given: GivenClass) -> bool:
        for name in ("entrypoint", "python", "url"):
            if spec.fields.get(name):
                self._error(spec.path(name), "can't be set for a server that is given as a class")
                return False
        spec.source = ServerCode(spec.kind, spec.implementation, pickled=given.pickled)
        spec.config_type = given.config_type
        spec.hooks = given.hooks
        return True

    def _find_interpreter(self, spec: ServerSpec, python: str) -> str | None:
        # Not `find_path`, which would follow a virtual environment's symbolic link out of it.
        file = self.tree.origin_at(spec.path("python")).file
        path = os.path.expanduser(python)
        found = (file and shutil.which(file.parent / path)) or shutil.which(python) or shutil.which(path)
        if found:
            spec.found_paths["python",] = str(found)
        return str(found) if found else None

    def _check_fields(self, spec: ServerSpec) -> None:
        model = spec.config_type
        aliases = model.aliases | ({} if "num_workers" in model.model_fields else {"num_workers": "replicas"})
        written = spec.fields
        spec.fields = {}
        # Where a field has two spellings, the one from the stronger layer wins.
        for name in sorted(written, key=lambda name: self.tree.origin_at((*spec.path(), name)).rank):
            spec.fields[aliases.get(name, name)] = written[name]
            spec.written_as[aliases.get(name, name)] = name
        for name in (name for name in model.shared_settings if self.resolved.get(name) is not None):
            self._share_setting(spec, name)
        spec.fields |= model.fallbacks(spec.fields, self.resolved)
        self._replace_masked_secrets(spec)
        self._build(spec)
        if not spec.config:
            return
        for name in spec.config.model_extra or ():
            if close := nearest(name, model.model_fields, cutoff=0.85):
                message = f"has no effect here; did you mean '{close}'?"
                self.problems.append(
                    Problem(self.tree.origin_at(spec.path(name)), (spec.key, name), message, warning=True)
                )
        spec.missing_extras = [] if spec.config.python else missing_extras(spec.config, spec.implementation)
        for path, value in _typed_values(spec.config):
            if isinstance(value, Path) and (found := find_path(value, self._origin(spec, path))):
                spec.found_paths[path] = str(found)
            elif isinstance(value, File):
                file, name = value.parts()
                if found := find_path(file, origin := self._origin(spec, path)):
                    spec.found_paths[path] = f"{found}:{name}" if name else str(found)
                else:
                    self._error(spec.path(*path), not_found(file, origin))

    def _replace_masked_secrets(self, spec: ServerSpec) -> None:
        """A dump's key comes again from where a field that is left out takes it, such as `policy_api_key`."""
        if "from_dump" not in self.resolved:
            return
        given = {name: value for name, value in spec.fields.items() if value != MASK}
        for name, value in spec.config_type.fallbacks(given, self.resolved).items():
            if value and spec.fields.get(name) == MASK:
                spec.fields[name] = value

    def _add_companions(self, spec: ServerSpec) -> Iterator[str]:
        """Yields the new keys. Fields under such a key adjust the companion, and a whole server there replaces it."""
        for name, block in spec.valid.companions(spec.launch_fields()).items():
            key = spec.fields[name] = f"{spec.key}_{name.removesuffix('_server')}"
            self._build(spec)
            own = self.resolved.get(key, {})
            if isinstance(own, dict) and not own.keys() & KIND_NAMES.keys():
                [(kind, implementations)] = block.items()
                block = {kind: {implementation: fields | own for implementation, fields in implementations.items()}}
                self.resolved[key] = self.companions[key] = block
                self.tree.members[key] = Node.of(block, self.tree.origin_at((key if own else spec.key,)))
                yield key

    def _build(self, spec: ServerSpec) -> None:
        model = spec.config_type
        spec.config = None
        try:
            spec.config = model.model_validate(spec.fields)
        except ValidationError as error:
            for path, message in explain(error, model):
                self._error(spec.path(*path), message)
        except Exception as error:  # From the user's own config class.
            self._error(spec.path(), f"{model.__name__} failed: {type(error).__name__}: {error}".partition("\n")[0])

    def _share_setting(self, spec: ServerSpec, name: str) -> None:
        weak = spec.fields.get(name)
        strong = self.resolved[name]
        if name in spec.fields and self.tree.origin_at(spec.path(name)).rank > self.tree.origin_at((name,)).rank:
            weak, strong = strong, weak
        else:
            spec.written_as.pop(name, None)
        spec.fields[name] = weak | strong if isinstance(weak, dict) and isinstance(strong, dict) else strong

    def _origin(self, spec: ServerSpec, path: KeyPath) -> Origin:
        shared = path[0] in spec.config_type.shared_settings and path[0] not in spec.written_as
        return self.tree.origin_at(path if shared else spec.path(*path))

    def _check_references(self, spec: ServerSpec, servers: dict[str, ServerSpec], keys: list[str]) -> None:
        for path, reference in _references(spec):
            target = servers.get(reference.name)
            if (
                reference.name not in keys
                and path == ("model_server",)
                and not self._samples
                and spec.kind in _SAMPLERS
            ):
                continue
            if reference.name not in keys:
                hint = did_you_mean(reference.name, [key for key in servers if servers[key].kind == reference.type])
                self._error(spec.path(*path, "name")[:4], f"there is no server '{reference.name}'{hint}", MissingServer)
            elif target and target.kind != reference.type:
                self._error(
                    spec.path(*path), f"'{target.key}' is one of the {target.kind}, not of the {reference.type}"
                )
            spec.references.append(reference.name)
        if spec.config_type is OpaqueConfig and spec.source:
            names = (value.get("name") for value in spec.fields.values() if isinstance(value, dict))
            spec.references += [name for name in names if name in keys]


def _references(spec: ServerSpec) -> Iterator[tuple[KeyPath, ServerRef]]:
    if spec.config:
        yield from ((path, value) for path, value in _typed_values(spec.config) if isinstance(value, ServerRef))
        return
    # Other fields are wrong, but a bad reference is worth reporting in the same pass.
    for name, info in spec.config_type.model_fields.items():
        model = nested_model(info.annotation)
        if model and issubclass(model, ServerRef) and name in spec.fields:
            try:
                yield (name,), model.model_validate(spec.fields[name])
            except ValidationError:
                continue


def _typed_values(value: Any, path: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    yield path, value
    if isinstance(value, BaseModel | dict | list):
        for key, member in enumerate(value) if isinstance(value, list) else dict(value).items():
            yield from _typed_values(member, (*path, key))
