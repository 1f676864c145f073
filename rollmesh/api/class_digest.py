"""A digest of all that is pickled with a class: its code, and the functions, classes and values that the code uses.

The pickle's own bytes would not do. They hold file names, line numbers, random ids and sets in any order, so the same
cell would differ in each kernel. Nor would the source text: a file may have been edited since it ran, and an
interactive class may have none.
"""

import contextlib
import dis
import enum
import hashlib
import inspect
from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle
from pydantic import BaseModel, SecretStr
from pydantic.fields import FieldInfo

from ng_core.protocol.errors import UsageError
from ng_core.secret_names import is_secret_name
from rollmesh.api.reducers import CachedFunction, members_of, recipe_for, travels_by_value
from rollmesh.handover.redaction import looks_like_a_key

_SCALARS = (type(None), bool, int, float, complex, str, bytes)
# Python derives these from the rest of a class, or from its place in a file.
_DERIVED_MEMBERS = (
    *("__dict__", "__weakref__", "__module__", "__firstlineno__", "__static_attributes__", "__slotnames__"),
    *("__annotat", "__signature__", "_abc_impl", "__pydantic_"),
    # An enum adds to these as it is used.
    *("_value2member_map_", "_hashable_values_", "_unhashable_values_"),
)
# These keys of pydantic's schemas hold the ids of objects, or only describe.
_UNSTABLE_SCHEMA_KEYS = ("ref", "schema_ref", "metadata")


class ClassDigest:
    """What travels by name counts by its name, and its module is noted, so that a user's own file can count too."""

    def __init__(self, name: str, value: object) -> None:
        self.modules: set[str] = set()
        # The values whose names or types say that they are secrets.
        self.secrets: set[str] = set()
        # By id. Each object is kept, so that no other gets its id.
        self._seen: dict[int, tuple[object, bytes]] = {}
        # The names that lead to the value at hand.
        self._trail = [name]
        try:
            self.hex = self._of(value).hex()[:16]
        except Exception as error:
            fix = "Make it in the class's setup() or lifespan() instead"
            raise UsageError(f"{' -> '.join(self._trail)} can't be sent to a server: {error}. {fix}") from None

    def _of(self, value: object) -> bytes:
        if type(value) in _SCALARS:
            return hashlib.sha256(ascii(value).encode()).digest()
        if id(value) not in self._seen:
            # This stands for the value wherever that refers to itself.
            self._seen[id(value)] = (value, self._of(f"cycle {len(self._trail)}"))
            digest = hashlib.sha256(type(value).__name__.encode())
            for part in self._parts_of(value):
                digest.update(part)
            self._seen[id(value)] = (value, digest.digest())
        return self._seen[id(value)][1]

    def _parts_of(self, value: Any) -> Iterable[bytes]:
        if type(value) in (list, tuple):
            return map(self._of, value)
        if isinstance(value, SecretStr) and len(value) >= 4:
            self.secrets.add(value.get_secret_value())
        if type(value) is dict:
            self._note_secrets(value)
            return map(self._of, value.items())
        if isinstance(value, set | frozenset):
            return sorted(map(self._of, value))
        if isinstance(value, ModuleType):
            return self._reference(value.__name__, "")
        if isinstance(value, CodeType):
            return self._code(value)
        if isinstance(value, type | FunctionType | CachedFunction) and not travels_by_value(value):
            return self._reference(value.__module__, value.__qualname__)
        if isinstance(value, type):
            return self._class(value)
        if isinstance(value, FunctionType):
            return self._function(value)
        return self._instance(value)

    def _reference(self, module: str, name: str) -> list[bytes]:
        if module == "__main__":
            raise ValueError("it is pickled by its name in __main__, which a server lacks")
        self.modules.add(module)
        return [self._of(module), self._of(name)]

    def _note_secrets(self, members: dict[Any, Any]) -> None:
        for name, member in members.items():
            value = member.default if isinstance(member, FieldInfo) else member
            if isinstance(value, str) and isinstance(name, str):
                key = value.removeprefix("Bearer ")
                if looks_like_a_key(key) and is_secret_name(name, variable=True):
                    self.secrets.add(key)

    def _named(self, members: dict[str, Any]) -> Iterator[bytes]:
        self._note_secrets(members)
        for name, member in members.items():
            self._trail.append(name)
            yield self._of(name)
            yield self._of(member)
            self._trail.pop()

    def _class(self, cls: type) -> Iterator[bytes]:
        if issubclass(cls, BaseModel):
            # The names in its annotations can be looked up only in this process.
            cls.model_rebuild(raise_errors=False, _types_namespace={})
        members = dict(vars(cls))
        yield self._of((cls.__name__, type(cls), cls.__bases__, inspect.get_annotations(cls)))
        yield from self._named(members.get("__pydantic_fields__", {}))
        if decorators := members.get("__pydantic_decorators__"):
            groups = (decorators.field_validators, decorators.model_validators, decorators.field_serializers)
            yield self._of([(name, decorator.info) for group in groups for name, decorator in group.items()])
        # Only the schema has the classes and values that annotations name as text.
        if isinstance(schema := members.get("__pydantic_core_schema__"), dict):
            yield self._of(_stable(schema))
        if issubclass(cls, enum.Enum):
            yield self._of(members_of(cls))
        yield from self._named({name: members[name] for name in members if not name.startswith(_DERIVED_MEMBERS)})

    def _function(self, function: FunctionType) -> Iterator[bytes]:
        code = function.__code__
        yield self._of((code, function.__name__, function.__doc__, function.__annotations__, vars(function)))
        yield self._of((function.__defaults__, function.__kwdefaults__))
        used = {name: function.__globals__[name] for name in _globals_in(code) if name in function.__globals__}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # The variable has no value yet.
                used[name] = cell.cell_contents
        yield from self._named(used)

    def _code(self, code: CodeType) -> Iterator[bytes]:
        self.modules.update(_imports_in(code))
        yield self._of((code.co_code, code.co_consts, code.co_exceptiontable, code.co_flags))
        yield self._of((code.co_names, code.co_varnames, code.co_freevars, code.co_cellvars))
        yield self._of((code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount))

    def _instance(self, value: Any) -> list[bytes]:
        """An object counts as the recipe from which pickle would build it again."""
        reducer = cloudpickle.Pickler.dispatch_table.get(type(value))
        recipe = recipe_for(value) or (reducer(value) if reducer else value.__reduce_ex__(4))
        if isinstance(recipe, str):
            return self._reference(getattr(value, "__module__", None) or type(value).__module__, recipe)
        return [self._of(list(part) if isinstance(part, Iterator) else part) for part in recipe]


def _stable(schema: Any) -> Any:
    if type(schema) is list:
        return [_stable(part) for part in schema]
    if type(schema) is not dict:
        return schema
    is_schema = isinstance(schema.get("type"), str)  # Otherwise its keys are the names of fields.
    return {key: _stable(part) for key, part in schema.items() if not (is_schema and key in _UNSTABLE_SCHEMA_KEYS)}


def _globals_in(code: CodeType) -> Iterator[str]:
    for instruction in dis.get_instructions(code):
        if instruction.opname in ("LOAD_GLOBAL", "STORE_GLOBAL", "DELETE_GLOBAL"):
            yield instruction.argval
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _globals_in(constant)


def _imports_in(code: CodeType) -> Iterator[str]:
    """Yield each module that the code's own import statements may load."""
    module = ""
    for instruction in dis.get_instructions(code):
        if instruction.opname == "IMPORT_NAME":
            module = instruction.argval
            yield module
        elif instruction.opname == "IMPORT_FROM":
            yield f"{module}.{instruction.argval}"
