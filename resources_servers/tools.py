"""An environment's `@tool` methods as schemas and argument checks."""

import inspect
import re
from dataclasses import dataclass
from typing import Annotated, Any, get_type_hints

from pydantic import BaseModel, ConfigDict, Field, ValidationError, create_model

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
        return {field.removeprefix(_PREFIX): value for field, value in parsed}


# Lets an argument be called `json`, `copy` or `schema`, which are attributes of every pydantic model.
_PREFIX = "argument_"


def tools_of(environment: type[Environment[Any]]) -> dict[str, Tool]:
    methods = inspect.getmembers(environment, lambda member: hasattr(member, "__rollmesh_tool__"))
    return {name: _describe(name, method) for name, method in methods}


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
