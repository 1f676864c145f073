"""How a family writes calls, as a grammar needs to know it. No I/O."""

from collections.abc import Callable
from dataclasses import dataclass

from models_servers.tokens.grammars.lark import Lark
from models_servers.tokens.grammars.schemas import Function
from ng_core.jsontext import Json


def json_arguments(lark: Lark, function: Function) -> str:
    return lark.json(function.schema, lenient=not function.is_strict)


@dataclass(frozen=True)
class CallSyntax:
    """Its texts are patterns for `Lark.pattern`. `call` has NAME and ARGUMENTS, and may have a NUMBER or a LABEL."""

    call: str
    # Around all calls of a reply, and between two. Without a separator, a reply has one call.
    opener: str = ""
    closer: str = ""
    separator: str | None = "~"
    arguments: Callable[[Lark, Function], str] = json_arguments

    def expression(self, lark: Lark, functions: list[Function], *, several: bool) -> str:
        call = lark.one_of(self._call(lark, function) for function in functions)
        further = f"({lark.pattern(self.separator)} {call})*" if several and self.separator is not None else ""
        return f"{lark.pattern(self.opener)} {call} {further} {lark.pattern(self.closer)}"

    def _call(self, lark: Lark, function: Function) -> str:
        ids = {"NUMBER": "/[0-9]{1,4}/", "LABEL": "/[A-Za-z0-9]{9}/"}
        return lark.pattern(self.call, NAME=lark.text(function.name), ARGUMENTS=self.arguments(lark, function), **ids)


@dataclass(frozen=True)
class TaggedArguments:
    """Each argument stands between tags, with a string as it is and any other value as JSON."""

    # Patterns, with KEY.
    before_string: str
    before_json: str
    # As it stands. Only this ends a string.
    closer: str

    def __call__(self, lark: Lark, function: Function) -> str:
        arguments = []
        for parameter in function.parameters():
            options = function.alternatives(parameter.schema)
            argument = lark.one_of(self._argument(lark, function, parameter.name, option) for option in options)
            arguments.append(f"({argument} {lark.pattern('~')}){'' if parameter.is_required else '?'}")
        return " ".join(arguments)

    def _argument(self, lark: Lark, function: Function, name: str, schema: Json) -> str:
        before_string = lark.pattern(self.before_string, KEY=lark.text(name))
        if strings := listed_strings(schema):
            return f"{before_string} {lark.one_of(lark.text(string + self.closer) for string in strings)}"
        if is_free_text(schema):
            function.refuse_if_strict(schema, {"type"})
            return f"{before_string} {lark.until(self.closer)}"
        before_json = lark.pattern(self.before_json, KEY=lark.text(name))
        return f"{before_json} {lark.json(schema, lenient=not function.is_strict)} {lark.text(self.closer)}"


def members_of(schema: Json) -> list[object]:
    """The values that a schema lists, if it does."""
    return [schema["const"]] if "const" in schema else list(schema.get("enum") or ())


def listed_strings(schema: Json) -> list[str]:
    may_be_string = schema.get("type", "string") == "string"
    return [member for member in members_of(schema) if may_be_string and isinstance(member, str)]


def is_free_text(schema: Json) -> bool:
    """Without a type, text will do."""
    has_other_type = schema.keys() & {"properties", "items"}
    return schema.get("type", None if has_other_type else "string") == "string" and not members_of(schema)
