"""A grammar for Gemma 4's arguments, in which only numbers, booleans and null are written as in JSON. No I/O."""

from models_servers.tokens.grammars.calls import is_free_text, listed_strings
from models_servers.tokens.grammars.lark import Lark
from models_servers.tokens.grammars.schemas import Function
from ng_core.jsontext import Json
from ng_core.modeling.grammar import GrammarError

_QUOTE = '<|"|>'
# A schema that refers to itself would have no end.
_MAX_VALUES = 100


def gemma_arguments(lark: Lark, function: Function) -> str:
    return _Values(lark, function).members(function.schema)


class _Values:
    def __init__(self, lark: Lark, function: Function) -> None:
        self._lark = lark
        self._function = function
        self._count = 0

    def members(self, schema: Json) -> str:
        """What stands between an object's braces. The template writes keys in alphabetical order."""
        self._function.refuse_if_strict(schema, {"type", "properties", "required", "additionalProperties"})
        lark = self._lark
        properties = schema.get("properties")
        if properties is None:
            others = schema.get("additionalProperties")
            member = f"/\\w+:/ {self._value(others if isinstance(others, dict) else {})}"
            return f'({member} ("," {member})*)?'
        required = schema.get("required") or ()
        # From the back: the members from here on, where one stands before them, and where none does.
        following = first = '""'
        for name in sorted(properties, key=str.lower, reverse=True):
            member = f"{lark.text(f'{name}:')} {self._value(properties[name])}"
            is_required = name in required
            first = lark.one_of([f"{member} {following}", *([] if is_required else [first])])
            following = lark.one_of([f'"," {member} {following}', *([] if is_required else [following])])
        return first

    def _value(self, schema: Json | bool) -> str:
        self._count += 1
        if self._count > _MAX_VALUES:
            raise GrammarError(f"in this model's format, '{self._function.name}' is too large, or refers to itself")
        options = self._function.alternatives(schema if isinstance(schema, dict) else {})
        return self._lark.one_of(map(self._alternative, options))

    def _alternative(self, schema: Json) -> str:
        lark = self._lark
        if strings := listed_strings(schema):
            return lark.one_of(lark.text(f"{_QUOTE}{string}{_QUOTE}") for string in strings)
        if is_free_text(schema):
            self._function.refuse_if_strict(schema, {"type"})
            return f"{lark.text(_QUOTE)} {lark.until(_QUOTE)}"
        if schema.get("type") == "object" or "properties" in schema:
            return f'"{{" {self.members(schema)} "}}"'
        if schema.get("type") == "array" or "items" in schema:
            self._function.refuse_if_strict(schema, {"type", "items"})
            item = self._value(schema.get("items", {}))
            return f'"[" ({item} ("," {item})*)? "]"'
        return lark.json(schema, lenient=not self._function.is_strict)
