"""A class that a Python caller has given, on its way to its server's process."""

import base64
import pickle
import sys
from dataclasses import dataclass, field

from ng_core.config.schema import Implementation, ServerConfig
from ng_core.hooks import Hooks
from ng_core.protocol.errors import UsageError


@dataclass(frozen=True)
class PickledClass:
    """It runs code and may hold secrets, so it travels only in the launcher's pipe."""

    # In base64: the class, and a list of classes and functions, each with its annotations as objects.
    data: str = field(repr=False)
    # It stands for the class in a run's fingerprint.
    digest: str
    # The modules that it refers to or imports, and where the caller's process looks for them.
    modules: tuple[str, ...]
    import_path: tuple[str, ...]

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
