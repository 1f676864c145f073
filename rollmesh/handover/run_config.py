"""A run's whole config as one file, with its paths in the run's folder and a variable for each secret."""

import contextlib
import os
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

from ng_core.config.dump import to_yaml
from ng_core.config.interpolate import resolve
from ng_core.config.layers import THIS_DIR
from ng_core.config.load import MeshConfig
from ng_core.config.secrets import hide_secrets
from ng_core.config.servers import ServerSpec
from ng_core.config.standalone import block_of, drop_weaker_spellings, escaped, set_at, settle_placement, value_at
from ng_core.config.tree import KeyPath, map_leaves
from ng_core.jsontext import Json
from ng_core.scrubbing import MASK, Scrubber, printable
from ng_core.secret_names import is_secret_name
from rollmesh.handover.redaction import MIN_SECRET_CHARS

FIRST_LINE = "# Rollmesh wrote this config of a run, and writes it again whenever the run goes on."
# These say how one command went about it, or which machine it was on. `overwrite` would discard the run.
_NEVER_SAVED = (
    "overwrite",
    "check",
    "resume_from_cache",
    "config_paths",
    "max_config_bytes",
    "mesh_token",
    "from_dump",
)
_WHOLE_REFERENCE = re.compile(r"\$\{\s*(oc\.env:)?\s*([\w-]+)\s*(?:,[^{}]*)?\}")


def is_run_config(file: Path) -> bool:
    with contextlib.suppress(OSError), file.open(errors="replace") as text:
        return text.readline(len(FIRST_LINE)) == FIRST_LINE
    return False


class RunConfig:
    """It has the servers with these keys and the settings with these names, at the values that were in effect."""

    def __init__(self, config: MeshConfig, keys: Collection[str], settings: Collection[str], folder: Path) -> None:
        self._folder = folder
        self._written = config.tree.plain()
        self._resolved, _ = resolve(self._written)
        # Not the config's `public`, in which a placeholder key such as `test` hides that word everywhere.
        self._hidden, _ = hide_secrets(self._written, self._resolved, config.servers.values())
        self._secrets = config.scrub.secrets
        self._scrub = Scrubber(secret for secret in self._secrets if len(secret) >= MIN_SECRET_CHARS)
        # What has to be given again: the names of variables, and `$NAME` for those of the environment.
        self._needed: list[str] = []

        names = [name for name in self._resolved if name in settings and name not in _NEVER_SAVED]
        tree = {name: self._resolved[name] for name in names}
        specs = [config.servers[key] for key in config.servers if key in keys]
        for spec in specs:
            tree[spec.key] = {spec.kind: {spec.implementation: self._fields_of(spec)}}
        self._tree: Json = map_leaves(tree, self._as_text)
        for spec in specs:
            block = block_of(self._tree, spec)
            drop_weaker_spellings(block, spec)
            # Within one file a setting wins over the field, so the setting alone holds the value.
            for name in set(spec.config_type.shared_settings) & set(block) & set(names):
                self._tree[name] = block.pop(name)
        self._shared = {(spec.key, name) for spec in specs for name in spec.config_type.shared_settings}
        settle_placement(self._tree, config)

    def set(self, place: KeyPath, value: Any) -> None:
        """A path within the run's folder is written so that it moves with the folder. None removes the value."""
        if len(place) > 3 and (place[0], place[3]) in self._shared and place[3] not in value_at(self._tree, place[:3]):
            place = place[3:]
        if value is None:
            (value_at(self._tree, place[:-1]) or {}).pop(place[-1], None)
        else:
            set_at(self._tree, place, map_leaves(value, self._path_as_text))

    def text(self, command: str, name: str, notes: list[str]) -> str:
        lines = [
            f'  {command} "+config_paths=[FOLDER/{name}]"',
            "resumes the run wherever its folder is. Name another output to start afresh.",
            *notes,
        ]
        body = to_yaml(self._tree)
        if needed := [name for name in dict.fromkeys(self._needed) if name.lstrip("$") + "}" in body]:
            lines.append(f"It has no secret. Set these in env.yaml, or with $ in the environment: {', '.join(needed)}")
        comments = "".join(f"# {printable(self._scrub(line)).replace(chr(10), ' ')}\n" for line in lines)
        return f"{FIRST_LINE}\n{comments}{body}"

    def _fields_of(self, spec: ServerSpec) -> Json:
        """What follows from a placement, a trainer or a companion is left out, and follows again."""
        written = block_of(self._resolved, spec)
        aliases = spec.config_type.aliases
        given = {aliases.get(name, name): value for name, value in written.items()}
        further = {*spec.config_type.fallbacks(given, self._resolved), *spec.config_type.shared_settings}
        fields = {
            spec.written_as.get(name, name): value
            for name, value in spec.fields.items()
            if name in spec.written_as or name in further
        }
        return {name: value for name, value in fields.items() if not _is_never_saved(spec, name)}

    def _as_text(self, place: KeyPath, value: Any) -> Any:
        """Return a value as the file has it."""
        if value is None or isinstance(value, bool):
            return value
        shown = value_at(self._hidden, place) if value_at(self._resolved, place) == value else None
        if shown is None:
            is_secret = str(value) in self._secrets and is_secret_name(place[-1], variable=True)
            shown = MASK if is_secret else value
        if isinstance(shown, str):
            shown = self._scrub(shown)
        if shown is value or shown == value:
            return escaped(value) if isinstance(value, str) else value
        if shown == MASK and (reference := self._source_of(place, value)):
            return reference
        first, *rest = str(shown).split(MASK)
        short_place = (place[0], *place[3:]) if len(place) > 3 else place
        stem = re.sub(r"\W", "_", "_".join(map(str, short_place)))
        text = escaped(first)
        for number, after in enumerate(rest, 1):
            text += self._reference(f"{stem}_secret{number if len(rest) > 1 else ''}") + escaped(after)
        return text

    def _source_of(self, place: KeyPath, secret: Any) -> str | None:
        """Return a reference to the variable that gave the secret, so that it can be given in the same way again."""
        written = value_at(self._written, place)
        if written is None:
            # A field that was left out takes a variable of the config, else one of the environment.
            for name, value in self._resolved.items():
                if value == secret and name.endswith(str(place[-1]).removeprefix("openai_")):
                    return self._source_of((name,), secret) or self._reference(name)
            named = (name for name, value in os.environ.items() if value == secret)
            variable = next((name for name in named if is_secret_name(name, variable=True)), None)
            return variable and self._reference(variable, in_environment=True)
        match = _WHOLE_REFERENCE.fullmatch(str(written))
        if match and match[1]:
            return self._reference(match[2], in_environment=True)
        return match and (self._source_of((match[2],), secret) or self._reference(match[2]))

    def _reference(self, name: str, *, in_environment: bool = False) -> str:
        self._needed.append(f"${name}" if in_environment else name)
        return f"${{oc.env:{name}}}" if in_environment else f"${{{name}}}"

    def _path_as_text(self, _: KeyPath, value: Any) -> Any:
        if isinstance(value, Path) and value.is_relative_to(self._folder):
            inner = value.relative_to(self._folder)
            return f"{THIS_DIR}/{escaped(str(inner))}" if inner.parts else THIS_DIR
        return escaped(self._scrub(str(value))) if isinstance(value, str | Path) else value


def _is_never_saved(spec: ServerSpec, name: str) -> bool:
    return name in _NEVER_SAVED and name in spec.config_type.shared_settings
