"""An environment's tools as schemas and argument checks: its `@tool` methods, and those that come with a schema."""

import inspect
import json
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any, get_type_hints

from pydantic import BaseModel, ConfigDict, Field, ValidationError, create_model

from ng_core.config.tree import leaves
from ng_core.environment import Environment, ToolError
from ng_core.hooks import is_reserved
from ng_core.jsontext import Json
from ng_core.protocol.body import Body
from ng_core.protocol.errors import UsageError, describe_invalid, did_you_mean
from ng_core.protocol.sessions import RESERVED_TOOL_NAMES


@dataclass(frozen=True)
class Tool:
    name: str
    description: str
    arguments: type[BaseModel]
    # Seconds after which a call is the model's mistake.
    timeout: float | None = None

    def declaration(self) -> Json:
        """The tool as a Responses request declares it."""
        schema = self.arguments.model_json_schema()
        for part in (schema, *schema["properties"].values()):
            part.pop("title", None)
        return _declaration(self, schema)

    def bind(self, environment: Environment[Any], arguments: Json) -> Callable[[], Any]:
        """The call, or a ToolError if the arguments do not fit."""
        try:
            parsed = self.arguments.model_validate(arguments)
        except ValidationError as error:
            raise ToolError(f"bad arguments for {self.name}: {describe_invalid(error)}") from None
        values = {field.removeprefix(_PREFIX): value for field, value in parsed}
        _refuse_huge_integers(values)
        return partial(getattr(environment, self.name), **values)


class SchemaTool:
    """`function` takes the rollout's environment and the arguments, which must also fit `signature`."""

    arguments = Body
    timeout = None

    def __init__(
        self,
        name: str,
        description: str,
        schema: Json,
        function: Callable[..., Any],
        signature: inspect.Signature | None = None,
    ) -> None:
        import jsonschema
        import referencing

        if name in RESERVED_TOOL_NAMES or not re.fullmatch(r"\w[\w.-]{0,127}", name, re.ASCII):
            raise UsageError(f"a tool can't be named '{name}'; rename it or leave it out")
        validator = jsonschema.validators.validator_for(schema)
        try:
            validator.check_schema(schema)
        except jsonschema.SchemaError as error:
            raise UsageError(f"the schema of the tool '{name}' is not valid: {error.message}") from None
        # With its own registry, it fetches no URL that a schema refers to.
        self._validator = validator(schema, registry=referencing.Registry())
        self.name = name
        self.description = description
        self._function = function
        self._signature = signature

    def declaration(self) -> Json:
        return _declaration(self, self._validator.schema)

    def bind(self, environment: Environment[Any], arguments: Json) -> Callable[[], Any]:
        _refuse_huge_integers(arguments)
        try:
            # Half a surrogate pair would break an MCP connection that other rollouts share.
            json.dumps(arguments, ensure_ascii=False, allow_nan=False).encode()
            problems = [f"{e.json_path}: {e.message[-200:]}" for e in self._validator.iter_errors(arguments)]
            if self._signature and not problems:
                self._signature.bind(**arguments)
        except (ValueError, TypeError, OverflowError) as error:
            problems = [str(error)[:200]]
        if problems:
            raise ToolError(f"bad arguments for {self.name}: {'; '.join(problems[:5])}")
        return partial(self._function, environment, arguments)


@dataclass
class Toolbox:
    """An environment whose `lifespan` yields one offers its tools too."""

    tools: list[SchemaTool]


def _refuse_huge_integers(arguments: Json) -> None:
    if any(isinstance(value, int) and value.bit_length() > _MAX_INTEGER_BITS for _, value in leaves(arguments)):
        raise ToolError("an integer in the arguments is too large")


def _declaration(tool: Tool | SchemaTool, schema: Json) -> Json:
    return {
        "type": "function",
        "name": tool.name,
        "description": tool.description,
        "parameters": schema,
        "strict": False,
    }


# Lets an argument be called `json`, `copy` or `schema`, which are attributes of every pydantic model.
_PREFIX = "argument_"
# Python refuses to print an integer of over 4,300 digits, so a model could crash a verifier with a sum of two.
_MAX_INTEGER_BITS = 4096


def tools_of(environment: type[Environment[Any]]) -> dict[str, Tool]:
    # A method that overrides a tool is a tool, with or without the decorator.
    members = (item for base in environment.__mro__ for item in vars(base).items())
    names = {name for name, member in members if inspect.isfunction(member) and hasattr(member, "__rollmesh_tool__")}
    methods = {name: getattr(environment, name) for name in sorted(names)}
    return {name: _describe(name, method, _timeout_of(environment, name)) for name, method in methods.items() if method}


def chosen_tools(choices: Any, own: dict[str, Tool | SchemaTool]) -> dict[str, Tool | SchemaTool]:
    """The tools that `tools_for_rollout` has named or defined."""
    if isinstance(choices, str | Mapping) or not isinstance(choices, Iterable):
        raise TypeError(f"it must return a list of tools' names or definitions, not a {type(choices).__name__}")
    chosen: dict[str, Tool | SchemaTool] = {}
    for choice in choices:
        if isinstance(choice, str):
            if choice not in own:
                raise ValueError(f"there is no tool '{choice}'{did_you_mean(choice, own)}")
            chosen[choice] = own[choice]
            continue
        if not (isinstance(choice, Mapping) and "name" in choice):
            raise TypeError("give each tool as its name, or as a dict with 'name' and 'parameters' at its top level")
        defined = _Definition.model_validate(choice)
        if defined.name in own or defined.name in chosen:
            raise ValueError(f"two tools are named '{defined.name}'")
        call = partial(_call_defined, defined.name)
        chosen[defined.name] = SchemaTool(defined.name, defined.description or "", defined.parameters, call)
    return chosen


class _Definition(Body):
    name: str
    description: str | None = None
    parameters: Json = Field(default={"type": "object", "properties": {}})


def _call_defined(name: str, environment: Any, arguments: Json) -> Any:
    return environment.call_tool(name, arguments)


def _timeout_of(environment: type, name: str) -> float | None:
    """A method that overrides a tool without the decorator keeps its limit."""
    members = (vars(base).get(name) for base in environment.__mro__)
    return next(vars(member)["__rollmesh_timeout__"] for member in members if hasattr(member, "__rollmesh_tool__"))  # type: ignore[no-any-return]


def _describe(name: str, method: Any, timeout: float | None) -> Tool:
    if name in RESERVED_TOOL_NAMES or is_reserved(name) or not re.fullmatch(r"\w{1,64}", name, re.ASCII):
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
    return Tool(name, inspect.getdoc(method) or "", arguments, timeout)
