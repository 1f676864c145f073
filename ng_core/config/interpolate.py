"""Resolve `${key}` and `${oc.env:NAME}` with OmegaConf, reporting every value that can't be resolved."""

import re
from typing import Any

from ng_core.config.tree import KeyPath, leaves, map_leaves
from ng_core.jsontext import Json
from ng_core.protocol.errors import nearest

_VARIABLE = re.compile(r"\$\{\s*(?:oc\.[a-z.]+:\s*|\.+)?([\w-]+)")
_NAME, _SPECIAL = re.compile(r"[a-z_]\w*", re.ASCII), re.compile(r"\$\{|\?\?\?")
_ESCAPE_HINT = r"is not a valid interpolation; write \${ for a literal ${"


def variables_used(tree: Json) -> set[str]:
    return {name for _, text in _interpolations(tree) for name in _VARIABLE.findall(text)}


def resolve(tree: Json) -> tuple[Json, dict[KeyPath, str]]:
    """The resolved tree and the errors by path. A value that fails stays as written."""
    pending = dict(_interpolations(tree))
    plain = {
        f"${{{name}}}": value
        for name, value in tree.items()
        if _NAME.fullmatch(name) and isinstance(value, str | int | float) and not _SPECIAL.search(str(value))
    }
    if all(text in plain for text in pending.values()):
        return map_leaves(tree, lambda path, value: plain[value] if path in pending else value), {}

    # Slow to import, and most configs need no more than the above.
    from omegaconf import OmegaConf, grammar_parser

    errors: dict[KeyPath, str] = {}
    for path, text in pending.items():
        try:
            grammar_parser.parse(text)
        except Exception:
            errors[path] = _ESCAPE_HINT
    try:
        root = OmegaConf.create(map_leaves(tree, lambda path, value: "" if path in errors else value))
    except RecursionError:
        return tree, dict.fromkeys(pending, "can't be interpolated: the config is nested too deeply for that")

    def resolved(path: KeyPath, value: Any) -> Any:
        if path not in pending or path in errors:
            return value
        try:
            found: Any = root
            for key in path:
                found = found[key]
            return OmegaConf.to_container(found, resolve=True) if OmegaConf.is_config(found) else found
        except Exception as error:
            errors[path] = _explain(error, tree)
            return value

    return map_leaves(tree, resolved), errors


def _interpolations(tree: Json) -> list[tuple[KeyPath, str]]:
    return [(path, value) for path, value in leaves(tree) if isinstance(value, str) and "${" in value]


def _explain(error: Exception, tree: Json) -> str:
    text = str(error).partition("\n")[0]
    if match := re.search(r"Environment variable '([^']*)' not found", text):
        return f"the environment variable {match[1]} is not set"
    if match := re.search(r"Interpolation key '([^']*)' not found", text):
        close = nearest(match[1], (name for name in tree if not isinstance(tree[name], dict)), cutoff=0.8)
        fix = f"did you mean '{close}'?" if close else f"set it in env.yaml or pass +{match[1]}=..."
        return f"the variable '{match[1]}' is not set; {fix}"
    return "its interpolation refers to itself" if "ecursi" in text else f"can't be interpolated: {text}"
