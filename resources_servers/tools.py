"""An environment's `@tool` methods as schemas and argument checks."""

import inspect
import re
from dataclasses import dataclass
from typing import Annotated, Any, get_type_hints

from pydantic import BaseModel, ConfigDict, Field, ValidationError, create_model

from ng_core.config.tree import leaves
from ng_core.environment import Environment, ToolError
from ng_core.errors import UsageError, describe_invalid
from ng_core.jsontext import Json
from ng_core.wire import RESERVED_TOOL_NAMES


@dataclass(frozen=True)
class Tool:
    name: str
    description: str
    arguments: type[BaseModel]

    def declaration(self) -> Json:
        """The tool as a Responses request declares it."""
        schema = self.arguments.model_json_schema()
        for part in (schema, *schema["properties"].values()):
            part.pop("title", None)
        described = {"name": self.name, "description": self.description, "parameters": schema}
        return {"type": "function", **described, "strict": False}

    def parse(self, arguments: Any) -> Json:
        try:
            parsed = self.arguments.model_validate(arguments)
        except ValidationError as error:
            raise ToolError(f"bad arguments for {self.name}: {describe_invalid(error)}") from None
        values = {field.removeprefix(_PREFIX): value for field, value in parsed}
        if any(isinstance(value, int) and value.bit_length() > _MAX_INTEGER_BITS for _, value in leaves(values)):
            raise ToolError("an integer in the arguments is too large")
        return values


# Lets an argument be called `json`, `copy` or `schema`, which are attributes of every pydantic model.
_PREFIX = "argument_"
# Python refuses to print an integer of over 4,300 digits, so a model could crash a verifier with a sum of two.
_MAX_INTEGER_BITS = 4096


def tools_of(environment: type[Environment[Any]]) -> dict[str, Tool]:
    # A method that overrides a tool is a tool, with or without the decorator.
    members = (item for base in environment.__mro__ for item in vars(base).items())
    names = {name for name, member in members if inspect.isfunction(member) and hasattr(member, "__rollmesh_tool__")}
    return {name: _describe(name, method) for name in sorted(names) if (method := getattr(environment, name))}


def _describe(name: str, method: Any) -> Tool:
    if name in RESERVED_TOOL_NAMES or hasattr(Environment, name) or not re.fullmatch(r"\w{1,64}", name, re.ASCII):
        raise UsageError(f"a tool can't be named '{name}'; rename the method")
    hints = get_type_hints(method, include_extras=True)
    fields: dict[str, Any] = {}
    for parameter in list(inspect.signature(method).parameters.values())[1:]:
        if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            raise UsageError(f"the tool '{name}' must take named arguments only, but has {parameter}")
        default = ... if parameter.default is parameter.empty else parameter.default
        annotation = Annotated[hints.get(parameter.name, Any), Field(alias=parameter.name)]  # type: ignore[valid-type]
        fields[_PREFIX + parameter.name] = (annotation, default)
    arguments = create_model(f"{name}_arguments", __config__=ConfigDict(extra="forbid"), **fields)
    return Tool(name, inspect.getdoc(method) or "", arguments)
