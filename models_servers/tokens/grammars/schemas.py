"""JSON schemas, made ready for a grammar. No I/O."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from ng_core.jsontext import Json
from ng_core.modeling.grammar import GrammarError

_PLAIN_NAME = re.compile(r"[\w.:/-]+")
# llguidance keeps a schema's numbers as floats.
_LARGEST_EXACT = 2**53
_DEFINITIONS = ("$defs", "definitions")
_BY_NAME = ("properties", "patternProperties", *_DEFINITIONS)
_DIRECT = ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf")
_COMBINING = {"anyOf", "oneOf", "allOf", "$ref"}
_ANNOTATIONS = {"title", "description", "default", "examples", "deprecated", "$schema", "$comment", *_DEFINITIONS}


@dataclass(frozen=True)
class Parameter:
    name: str
    schema: Json
    is_required: bool


@dataclass(frozen=True)
class Function:
    """A tool that a reply may call."""

    name: str
    schema: Json
    # Whether a schema that can't be enforced in full is refused. Otherwise as much is enforced as can be.
    is_strict: bool

    @classmethod
    def of(cls, function: Json) -> "Function":
        schema: Json = {"type": "object"} | (function.get("parameters") or {"properties": {}})
        if not _PLAIN_NAME.fullmatch(function["name"]):
            raise GrammarError(f"a call has no way to spell the tool name {function['name'][:100]!r}")
        if schema["type"] != "object":
            raise GrammarError(f"the parameters of '{function['name']}' must be of the type object")
        return cls(function["name"], closed(schema), bool(function.get("strict")))

    def parameters(self) -> Iterator[Parameter]:
        """For a format that writes each argument by itself."""
        schema = self.schema
        properties = schema.get("properties")
        required = schema.get("required") or []
        if properties is None or _COMBINING & schema.keys() or not properties.keys() >= set(required):
            raise GrammarError(f"in this model's format, '{self.name}' must list its parameters under `properties`")
        self.refuse_if_strict(schema, {"type", "properties", "required", "additionalProperties"})
        for name, own in properties.items():
            yield Parameter(name, own if isinstance(own, dict) else {}, name in required)

    def alternatives(self, schema: Json) -> Iterator[Json]:
        """Take references and unions apart into plain schemas, of which a value must fit one.

        Each has one type at most, and the tool's definitions, so that it can be compiled by itself.
        """
        definitions = {key: self.schema[key] for key in _DEFINITIONS if key in self.schema}
        waiting = [schema]
        followed: set[str] = set()
        for option in waiting:
            keyword = min(_COMBINING & option.keys(), default=None)
            if keyword:
                self.refuse_if_strict(option, {keyword} - {"oneOf"})
            if keyword == "$ref":
                if option[keyword] not in followed:
                    followed.add(option[keyword])
                    waiting.append(self._referred_to(option[keyword]))
            elif keyword == "allOf" and len(option[keyword]) > 1:
                raise GrammarError(f"in this model's format, `allOf` can't be enforced in '{self.name}'")
            elif keyword:
                waiting += option[keyword]
            elif isinstance(option.get("type"), list):
                waiting += [option | {"type": name} for name in option["type"]]
            else:
                yield definitions | option

    def refuse_if_strict(self, schema: Json, enforced: set[str]) -> None:
        if self.is_strict and (others := schema.keys() - enforced - _ANNOTATIONS):
            raise GrammarError(f"in this model's format, `{min(others)}` can't be enforced in the strict '{self.name}'")

    def _referred_to(self, reference: str) -> Json:
        section, _, name = reference.removeprefix("#/").partition("/")
        found: Json | None = self.schema.get(section, {}).get(name) if section in _DEFINITIONS else None
        if found is None:
            raise GrammarError(f"'{self.name}' refers to '{reference}', which is none of its definitions")
        return found


def closed(schema: Json) -> Json:
    """An object that lists its properties gets no others, unless it asks for them. A model would go on inventing."""
    if any(map(_adds_properties_up, _subschemas(schema))):
        return schema
    copy: Json = _closed(schema)
    return copy


def refuse_unwritable(schema: Json, control_tokens: Iterable[str]) -> None:
    """llguidance would write something else in the place of these, and say nothing."""
    texts = []
    for value in _demanded_values(schema):
        if isinstance(value, int) and abs(value) > _LARGEST_EXACT:
            raise GrammarError(f"it demands the number {value}, and numbers are exact only up to 2**53")
        if isinstance(value, str):
            texts.append(value)
    joined = "\0".join(texts)
    if token := next((token for token in control_tokens if token in joined), None):
        raise GrammarError(f"it demands the text {token}, which is a control token of this model")


def _demanded_values(schema: Json) -> Iterator[Any]:
    waiting: list[Any] = []
    for part in _subschemas(schema):
        waiting += [part.get("const"), part.get("enum"), part.get("pattern"), list(part.get("properties") or ())]
        # A far bound on the other side, as that of a 64-bit integer, demands nothing.
        waiting += [max(part[key], 0) for key in ("minimum", "exclusiveMinimum") if key in part]
        waiting += [min(part[key], 0) for key in ("maximum", "exclusiveMaximum") if key in part]
    for value in waiting:
        if isinstance(value, dict):
            waiting += [*value.keys(), *value.values()]
        elif isinstance(value, list):
            waiting += value
        else:
            yield value


def _closed(schema: Any) -> Any:
    if isinstance(schema, list):
        return [_closed(member) for member in schema]
    if not isinstance(schema, dict):
        return schema
    copy = dict(schema)
    for key, value in schema.items():
        if key in _BY_NAME and isinstance(value, dict):
            copy[key] = {name: _closed(member) for name, member in value.items()}
        elif key in _DIRECT:
            copy[key] = _closed(value)
    properties = schema.get("properties")
    needs_others = schema.keys() & {"patternProperties", "minProperties"}
    if isinstance(properties, dict) and not needs_others and properties.keys() >= set(schema.get("required") or ()):
        copy.setdefault("additionalProperties", False)
    return copy


def _adds_properties_up(schema: Json) -> bool:
    """Closing any part of such a schema would rule out the other parts' properties."""
    is_combined = bool(_COMBINING & schema.keys())
    return len(schema.get("allOf") or ()) > 1 or (is_combined and bool(schema.keys() & {"properties", "required"}))


def _subschemas(schema: Json) -> Iterator[Json]:
    waiting: list[Any] = [schema]
    for member in waiting:
        if isinstance(member, list):
            waiting += member
        elif isinstance(member, dict):
            yield member
            waiting += [member[key] for key in _DIRECT if key in member]
            waiting += [list(member[key].values()) for key in _BY_NAME if isinstance(member.get(key), dict)]
