"""Which config values are secret, and the config without them."""

import os
import re
from collections.abc import Iterable
from typing import Any, get_args

from pydantic import BaseModel, SecretStr

from ng_core.config.interpolate import resolve, variables_used
from ng_core.config.model_errors import nested_model
from ng_core.config.servers import ServerSpec
from ng_core.config.tree import KeyPath, leaves, map_leaves
from ng_core.errors import nearest
from ng_core.jsontext import Json
from ng_core.scrubbing import MASK

_SECRET_NAME = re.compile(
    r"passw(or)?d|passphrase|secrets?$|credentials?$|authorization$|(api|access|private|auth|secret)[_-]?keys?($|[_-])"
    r"|(^|[_-]|access|auth)token$",
    re.IGNORECASE,
)
_TOKENIZER_NAME = re.compile(r"(^|_)(eos|bos|pad|unk|sep|cls|mask|stop|start|end|per)_token$")
_ENV_VARIABLE = re.compile(r"\$\{\s*oc\.env:\s*(\w+)[^{}]*\}")


def is_secret_name(name: str | int) -> bool:
    return bool(_SECRET_NAME.search(str(name))) and not _TOKENIZER_NAME.search(str(name))


def hide_secrets(written: Json, resolved: Json, servers: Iterable[ServerSpec]) -> tuple[Json, set[str]]:
    """The resolved tree with every secret masked, and the secrets themselves."""
    typed: set[KeyPath] = set()
    secrets = {os.environ[name] for name in variables_used(written) if is_secret_name(name) and name in os.environ}
    keys = set()
    for spec in servers:
        keys.add(spec.key)
        typed |= {spec.path(name) for name in spec.fields if _is_secret_field(spec.config_type, name)}
        for path, value in leaves(spec.fields):
            if _is_typed_secret(spec.config_type, path) and _holds_something(value):
                typed.add(spec.path(*path))
                secrets.add(str(value))

    def is_secret(path: KeyPath, value: Any) -> bool:
        own_name = next(name for name in reversed(path) if isinstance(name, str))
        in_secret_variable = path[0] not in keys and is_secret_name(path[0])
        is_typed = path in typed or path[:4] in typed
        return _holds_something(value) and (is_typed or in_secret_variable or is_secret_name(own_name))

    secrets |= {str(value) for path, value in leaves(resolved) if is_secret(path, value)}

    def masked(path: KeyPath, value: Any) -> Any:
        if is_secret(path, value):
            return MASK
        if isinstance(value, str):
            return _ENV_VARIABLE.sub(lambda match: MASK if is_secret_name(match[1]) else match[0], value)
        return value

    # Masking before interpolation hides a secret wherever it flows, and nothing that merely equals it.
    hidden, _ = resolve(map_leaves(written, masked))
    return map_leaves(hidden, masked), secrets


def _holds_something(value: Any) -> bool:
    return value not in (None, "", "???") and not isinstance(value, bool)


def _mentions_secret(annotation: Any) -> bool:
    return annotation is SecretStr or any(map(_mentions_secret, get_args(annotation)))


def _is_secret_field(model: type[BaseModel], name: str) -> bool:
    """A misspelt secret field counts too: the dump is printed in spite of the error."""
    known = name if name in model.model_fields else nearest(name, model.model_fields, cutoff=0.8)
    return known is not None and _mentions_secret(model.model_fields[known].annotation)


def _is_typed_secret(model: type[BaseModel] | None, path: KeyPath) -> bool:
    for name in path:
        if model and (field := model.model_fields.get(str(name))):
            if _mentions_secret(field.annotation):
                return True
            model = nested_model(field.annotation)
    return False
