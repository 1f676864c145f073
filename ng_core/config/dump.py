"""Write a config as YAML, optionally with the origin of each value."""

from collections.abc import Iterator
from typing import Any

import yaml

from ng_core.config.tree import Node
from ng_core.config.yaml_reader import scalar
from ng_core.jsontext import Json
from ng_core.scrubbing import printable


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_str(self, text: str) -> yaml.ScalarNode:
        # Quote what either YAML 1.1 or our own reader would take for something else, and keep to one line.
        plain = text.isprintable() and isinstance(scalar(text), str)
        return self.represent_scalar("tag:yaml.org,2002:str", text, style=None if plain else '"')


_Dumper.add_representer(str, _Dumper.represent_str)


def to_yaml(value: Any, *, flow: bool = False) -> str:
    return yaml.dump(value, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=2**30, default_flow_style=flow)


def to_explained_yaml(public: Json, tree: Node) -> str:
    return "".join(_explained(public, tree, "")) or "{}\n"


def _explained(block: Json, node: Node, indent: str) -> Iterator[str]:
    for key, value in block.items():
        # The members of an interpolated mapping were all set by that one line.
        member = node.members.get(key) if isinstance(node.value, dict) else node
        if key == "from_dump" and not indent:
            yield f"{key}: {_inline(value)}\n"
        elif isinstance(value, dict) and value and member:
            yield f"{indent}{_inline(key)}:\n"
            yield from _explained(value, member, indent + "  ")
        else:
            origin = printable(str(member.origin)) if member else "policy_* variable, environment or placement"
            yield f"{indent}{_inline(key)}: {_inline(value)}  # {origin}\n"


def _inline(value: Any) -> str:
    return to_yaml([value], flow=True).strip()[1:-1]
