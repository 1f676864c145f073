"""Some formats write a value without its type, so `7` is a number or a string as the tool's schema says. No I/O."""

import ast
import contextlib
import json
from collections.abc import Iterator
from typing import Any

from models_servers.tokens.families.reading import json_value
from ng_core.jsontext import Json

_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
_TYPE_NAMES = {type(None): "null", list: "array", dict: "object"}


def typed_argument(text: str, tools: list[Json], tool_name: str, parameter: str) -> Any:
    """The value that `text` stands for. It stays text if the tool does not declare the parameter."""
    root = next((tool["function"].get("parameters") for tool in tools if tool["function"]["name"] == tool_name), None)
    options = [option for schema in _schemas_of(parameter, root) for option in _options(schema, root)]
    members = [member for option in options for member in _members(option)]
    if not options or text in members:
        return text
    value = _literal(text)
    types = {name for option in options for name in _types(option)}
    takes_text = "string" in types or (members and all(isinstance(member, str) for member in members) and not types)
    # Where text would do too, only null, a list or an object is plainly something else.
    return text if takes_text and _TYPE_NAMES.get(type(value)) not in types else value


def _schemas_of(parameter: str, root: Any) -> Iterator[Any]:
    for option in _options(root, root):
        properties = option.get("properties")
        if isinstance(properties, dict) and parameter in properties:
            yield properties[parameter]
        else:
            yield option.get("additionalProperties")


def _options(schema: Any, root: Any) -> Iterator[Json]:
    """The schema and all that it refers to or combines."""
    waiting = [schema]
    seen: set[int] = set()
    for option in waiting:
        if not isinstance(option, dict) or id(option) in seen:
            continue
        seen.add(id(option))
        yield option
        waiting.append(_referred_to(option.get("$ref"), root))
        for keyword in ("anyOf", "oneOf", "allOf"):
            waiting += _listed(option.get(keyword))


def _referred_to(reference: Any, root: Any) -> Any:
    if not (isinstance(reference, str) and reference.startswith("#")):
        return None
    with contextlib.suppress(LookupError, TypeError, ValueError):
        for step in reference.split("/")[1:]:
            root = root[int(step) if isinstance(root, list) else step.replace("~1", "/").replace("~0", "~")]
        return root
    return None


def _types(option: Json) -> list[str]:
    names = [name for name in _listed(option.get("type")) if isinstance(name, str)]
    return [*names, "null"] if option.get("nullable") else names


def _members(option: Json) -> list[Any]:
    return [option["const"]] if "const" in option else _listed(option.get("enum"))


def _listed(value: Any) -> list[Any]:
    if isinstance(value, list):
        return value
    return [] if value is None else [value]


def _literal(text: str) -> Any:
    """Templates write values as JSON, or as Python prints them."""
    bare = text.strip()
    with contextlib.suppress(ValueError):
        return json_value(_PYTHON_WORDS.get(bare, bare))
    if bare.startswith(("[", "{")):
        with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return json_value(json.dumps(ast.literal_eval(bare)))
    return text
