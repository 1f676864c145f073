"""A class that a Python caller has given, on its way to its server's process."""

import base64
import json
import pickle
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from ng_core.config.schema import Implementation, ServerConfig
from ng_core.hooks import Hooks
from ng_core.protocol.errors import UsageError

# It ends the name of a file in which a run has saved a class. `entrypoint` takes such a file.
SUFFIX = ".class.json"
_PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"


@dataclass(frozen=True)
class PickledClass:
    """It runs code and may hold secrets, so it travels in the launcher's pipe, and is saved only without them."""

    # In base64: the class, and a list of classes and functions, each with its annotations as objects.
    data: str = field(repr=False)
    # It stands for the class in a run's fingerprint.
    digest: str
    # The modules that it refers to or imports, and where the caller's process looks for them.
    modules: tuple[str, ...]
    import_path: tuple[str, ...]
    # Its text for a reader, where Python still has that.
    source: str = field(default="", repr=False)
    # The values in it whose names say that they are secrets.
    secrets: tuple[str, ...] = field(default=(), repr=False)

    @classmethod
    def from_file(cls, file: Path, import_path: tuple[str, ...]) -> Self:
        try:
            saved = json.loads(file.read_bytes())
            if saved["python"] != _PYTHON:
                raise UsageError(f"{file} holds a class that only Python {saved['python']} can load")
            return cls(str(saved["data"]), str(saved["digest"]), tuple(saved["modules"]), import_path, saved["source"])
        except (OSError, ValueError, LookupError, TypeError):
            raise UsageError(f"{file} is not a class as a run saves it") from None

    def as_file(self) -> bytes:
        described = {"python": _PYTHON, "digest": self.digest, "modules": self.modules, "source": self.source}
        return json.dumps(described | {"data": self.data}, indent=2).encode() + b"\n"

    def unpickle(self) -> type[Implementation]:
        # In the caller's order, so that each name means the module that it meant there.
        sys.path[:] = dict.fromkeys([*self.import_path, *sys.path])
        try:
            implementation, annotated = pickle.loads(base64.b64decode(self.data))
        except Exception as error:
            raise UsageError(f"the class can't be loaded in its server: {type(error).__name__}: {error}") from None
        # An annotation that is text names something in the caller's module, which this process lacks.
        for owner, annotations in annotated:
            owner.__annotations__ = owner.__annotations__ | annotations
        assert isinstance(implementation, type) and issubclass(implementation, Implementation)
        return implementation


@dataclass(frozen=True)
class GivenClass:
    """The launcher's process validates a server's fields with this, and never unpickles the class."""

    pickled: PickledClass
    config_type: type[ServerConfig]
    hooks: Hooks
