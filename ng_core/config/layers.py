"""Stack the layers, weakest first: listed files after their includes, `env.yaml`, the command line."""

import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ng_core.config.kinds import KIND_NAMES
from ng_core.config.overrides import Override
from ng_core.config.paths import find_path, not_found
from ng_core.config.tree import Node, Origin, Problem, Unreadable, display, merge_block, remove, server_of
from ng_core.config.yaml_reader import read_yaml

ENV_FILE = "env.yaml"
# In a file, it stands for that file's folder.
THIS_DIR = "${this_dir:}"
_UNESCAPED_THIS_DIR = re.compile(r"(?<!\\)" + re.escape(THIS_DIR))
# Where Compose puts it as a secret.
_SECRET_ENV_FILE = Path("/run/secrets", ENV_FILE)
_MAX_INCLUDE_DEPTH = 100


@dataclass(frozen=True)
class Redefinition:
    """A file sets a server that another file, which it does not include, has set before."""

    key: str
    first: Node
    second: Node


class Layers:
    def __init__(
        self, max_bytes: int, max_nesting: int, find: Callable[[str, Origin], Path | None] = find_path
    ) -> None:
        self._find = find
        self.max_bytes = max_bytes
        self.max_nesting = max_nesting
        self.env_file = (_SECRET_ENV_FILE if os.path.isfile(_SECRET_ENV_FILE) else Path(ENV_FILE)).resolve()
        self.blocks: dict[str, Node] = {}
        self.problems: list[Problem] = []
        self.redefinitions: list[Redefinition] = []
        # Each file that was read, with all that it includes, directly or not.
        self.files: dict[Path, set[Path]] = {}
        self._rank = 0

    def stack(self, overrides: Sequence[Override]) -> Node:
        listed = [override.value for override in overrides if override.path == ("config_paths",)]
        for files in listed:
            self._include(Node.of(files, Origin()), [])
        if self.env_file.is_file():
            self._add_file(self.env_file, [])
        for override in overrides:
            if override.path != ("config_paths",):
                self._apply(override)
        return Node(self.blocks, Origin())

    def _include(self, listed: Node, chain: list[Path]) -> set[Path]:
        included: set[Path] = set()
        for entry in listed.as_list():
            if entry.value is None:
                continue
            if not isinstance(entry.value, str):
                message = "must be a list of file names"
            elif (file := self._find(entry.value, entry.origin)) is None:
                message = not_found(entry.value, entry.origin)
            elif file in chain:
                message = "includes form a cycle: " + " -> ".join(map(display, [*chain, file]))
            elif len(chain) > _MAX_INCLUDE_DEPTH:
                message = f"includes are nested more than {_MAX_INCLUDE_DEPTH} deep"
            else:
                if file not in self.files and file != self.env_file:
                    self._add_file(file, chain)
                included |= {file, *self.files.get(file, ())}
                continue
            self.problems.append(Problem(entry.origin, ("config_paths",), message))
        return included

    def _add_file(self, file: Path, chain: list[Path]) -> None:
        self.files[file] = set()
        try:
            blocks = dict(self._read(file).members)
        except Unreadable as error:
            self.problems.append(error.problem)
            return
        if listed := blocks.pop("config_paths", None):
            self.files[file] = self._include(listed, [*chain, file])
        self._rank += 1
        for key, block in blocks.items():
            old = self.blocks.get(key)
            new = _ranked(block, self._rank)
            unrelated = old and old.origin.file not in self.files[file] and file != self.env_file
            if old and unrelated and server_of(old) and server_of(new):
                self.redefinitions.append(Redefinition(key, old, new))
            self.blocks[key] = merge_block(old, new)

    def _read(self, file: Path) -> Node:
        origin = Origin(file, 1)
        try:
            with file.open("rb") as stream:
                data = stream.read(self.max_bytes + 1)
        except OSError as error:
            raise Unreadable(origin, f"can't be read: {error.strerror}") from None
        if len(data) > self.max_bytes:
            raise Unreadable(origin, f"is over {self.max_bytes} bytes (max_config_bytes)")
        return _with_own_folder(read_yaml(data, origin, self.max_bytes, self.max_nesting), str(file.parent))

    def _apply(self, override: Override) -> None:
        self._rank += 1
        origin = Origin(rank=self._rank)
        key, *rest = override.path
        if not override.delete:
            value: Any = override.value
            for name in reversed(rest):
                value = {name: value}
            self.blocks[key] = merge_block(self.blocks.get(key), Node.of(value, origin))
            return
        if rest and (server := server_of(self.blocks.get(key))):
            kind, implementation, _ = server
            rest = [KIND_NAMES[rest[0]], *rest[1:]] if rest[0] in KIND_NAMES else [kind, implementation, *rest]
        try:
            self.blocks = remove(Node(self.blocks, origin), (key, *rest)).members
        except KeyError:
            self.problems.append(Problem(origin, override.path, "is not set, so it can't be removed"))


def _with_own_folder(node: Node, folder: str) -> Node:
    if isinstance(node.value, dict):
        return Node({key: _with_own_folder(member, folder) for key, member in node.value.items()}, node.origin)
    if isinstance(node.value, list):
        return Node([_with_own_folder(member, folder) for member in node.value], node.origin)
    if isinstance(node.value, str) and THIS_DIR in node.value:
        return Node(_UNESCAPED_THIS_DIR.sub(lambda _: folder.replace("${", r"\${"), node.value), node.origin)
    return node


def _ranked(node: Node, rank: int) -> Node:
    """A file's rank is known only after its includes have been read."""
    value = {key: _ranked(member, rank) for key, member in node.members.items()} or node.value
    return Node(value, replace(node.origin, rank=rank))
