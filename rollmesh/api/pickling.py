"""Pack a caller's environment class for its server."""

import base64
import contextlib
import enum
import inspect
import io
import os
import sys
from typing import Any, get_type_hints

import cloudpickle

from ng_core.config.pickled_class import GivenClass, PickledClass
from ng_core.environment import Environment
from ng_core.hooks import Hooks
from ng_core.protocol.errors import UsageError
from resources_servers.hosting.tools import tools_of
from rollmesh.api.changed_constants import refuse_changed_constants
from rollmesh.api.class_digest import ClassDigest
from rollmesh.api.reducers import recipe_for, travels_by_value, whole_enum


def checked_environment(environment: object) -> type[Environment[Any]]:
    if isinstance(environment, Environment):
        raise UsageError(f"pass the class {type(environment).__name__} itself; each rollout gets its own instance")
    if not (isinstance(environment, type) and issubclass(environment, Environment)):
        raise UsageError(f"environment must be a subclass of ng_core.Environment, but is {environment!r:.80}")
    environment.check_definition()
    return environment


def pack(environment: type[Environment[Any]]) -> GivenClass:
    contents = (environment, _resolved_annotations(environment))
    digest = ClassDigest(environment.__name__, contents)
    refuse_changed_constants(digest.modules)
    buffer = io.BytesIO()
    try:
        _Pickler(buffer).dump(contents)
    except Exception as error:
        raise UsageError(f"{environment.__name__} can't be sent to a server: {error}") from None
    pickled = PickledClass(
        data=base64.b64encode(buffer.getvalue()).decode(),
        digest=digest.hex,
        modules=tuple(sorted(digest.modules)),
        import_path=tuple(map(os.path.abspath, sys.path)),
        source=_source_of(environment),
        secrets=tuple(digest.secrets),
    )
    return GivenClass(pickled, environment.config_type(), Hooks.of(environment))


def _source_of(environment: type[Environment[Any]]) -> str:
    """A notebook has the text of a class's methods, but not of the class."""
    with contextlib.suppress(OSError, TypeError, SyntaxError):
        return inspect.getsource(environment)
    methods = [member for member in vars(environment).values() if inspect.isfunction(member)]
    with contextlib.suppress(OSError, TypeError, SyntaxError):
        return f"class {environment.__name__}:\n" + "\n".join(map(inspect.getsource, methods))
    return ""


def _resolved_annotations(environment: type[Environment[Any]]) -> list[tuple[object, dict[str, Any]]]:
    """Return the annotations that a server reads, as objects. `from __future__ import annotations` makes them text."""
    tools = [getattr(environment, name) for name in tools_of(environment)]
    annotated: list[tuple[object, dict[str, Any]]] = [
        (tool, get_type_hints(tool, include_extras=True)) for tool in tools if travels_by_value(tool)
    ]
    if travels_by_value(environment):
        annotated.append((environment, {"config": environment.config_type()}))
    return annotated


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: object) -> Any:
        recipe = recipe_for(value) or super().reducer_override(value)
        if isinstance(value, type) and issubclass(value, enum.Enum) and recipe is not NotImplemented:
            return whole_enum(value, recipe)
        return recipe
