"""Turn pydantic's complaints about a block into messages that name the fix and never quote a value."""

import re
from collections.abc import Iterator
from typing import Any, get_args

from pydantic import BaseModel, ValidationError

from ng_core.config.schema import ServerConfig
from ng_core.config.settings import BACKENDS, VLA_MODELS
from ng_core.config.tree import KeyPath, leaves
from ng_core.protocol.errors import did_you_mean

# How pydantic names one alternative of a union, at the end of a path.
_ALTERNATIVE = re.compile(r"(literal|list|dict|function-\w+)\[.*|(constrained-)?(bool|int|float|str)")


def explain(error: ValidationError, model: type[BaseModel]) -> Iterator[tuple[KeyPath, str]]:
    """A value that fits none of a union's alternatives is one problem."""
    alternatives: dict[KeyPath, list[str]] = {}
    for path, message in _each_problem(error, model):
        if len(path) > 1 and _ALTERNATIVE.fullmatch(str(path[-1])) and message.startswith(("should", "must")):
            alternatives.setdefault(path[:-1], []).append(message.partition(", unable to")[0])
        else:
            yield path, message
    for path, messages in alternatives.items():
        yield path, ", or ".join(dict.fromkeys(messages))


def _each_problem(error: ValidationError, model: type[BaseModel]) -> Iterator[tuple[KeyPath, str]]:
    for problem in error.errors(include_url=False):
        path = problem["loc"]
        kind = problem["type"]
        if kind == "extra_forbidden":
            hint = did_you_mean(str(path[-1]), _field_names(model, path[:-1]))
            message = foreign_feature(str(path[-1]), problem["input"]) or f"unknown field{hint}"
        elif kind == "missing":
            message = "is required"
        elif kind == "string_type" and isinstance(problem["input"], bool | int | float):
            message = "must be text; put the value in quotes so that it stays as typed"
        elif kind == "model_type":
            message = "must be a mapping of fields"
        else:
            message = problem["msg"].removeprefix("Value error, ").replace("Input should", "should")
        yield path, message


def foreign_feature(key: str, value: Any) -> str | None:
    """If an unknown key or its value asks for a feature of another system, say which."""
    for path, leaf in leaves({key: value}):
        for word in (*path, leaf):
            if (backend := str(word).lower()) in BACKENDS:
                return f"is not how a back end is chosen or set up; write `backend: {backend}` in the trainer's block"
            if str(word).lower() in VLA_MODELS:
                return "is not how such a model is chosen; use `vla_model`, and set its `family`"
    return None


def nested_model(annotation: Any) -> type[BaseModel] | None:
    """The model in an annotation such as `list[Model] | None`."""
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return annotation
    return next(filter(None, map(nested_model, get_args(annotation))), None)


def _field_names(model: type[BaseModel], path: KeyPath) -> list[str]:
    for name in path:
        if field := model.model_fields.get(str(name)):
            model = nested_model(field.annotation) or model
    aliases = model.aliases if issubclass(model, ServerConfig) else {}
    return [*model.model_fields, *aliases]
