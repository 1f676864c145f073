"""The key that keeps a machine's other users out of a launched engine. The engine's side is `rollmesh_engine_key`."""

import secrets
from pathlib import Path

from pydantic import SecretStr

from models_servers.tokens import standalone
from models_servers.tokens.served_config import ServedConfig, flag_values
from ng_core.protocol.errors import UsageError
from ng_core.scrubbing import OWN_KEY_PREFIX

KEY_MODULE = "rollmesh_engine_key"
KEY_FOLDER = str(Path(standalone.__file__).parent)
_FLAG = "--api-key"
_PROBE_SECONDS = 60
_PROBE_BYTES = 2**24


def engine_key(config: ServedConfig) -> SecretStr:
    """The one that the user chose, else a new one."""
    configured = [config.api_key.get_secret_value()] if config.api_key else []
    chosen = [key.strip() for key in flag_values(config.engine_args, _FLAG) or configured]
    return SecretStr(next(filter(None, chosen), OWN_KEY_PREFIX + secrets.token_hex(32)))


def without_key(arguments: list[str]) -> list[str]:
    """A command line that others may read."""
    kept = []
    is_key = False
    for word in arguments:
        if word.startswith("-"):
            is_key = word.partition("=")[0].replace("_", "-") == _FLAG
        if not is_key:
            kept.append(word)
    return kept


async def require_locked(name: str, url: str) -> None:
    """Some of an engine's modes ignore a key, so we try a control route without it. Both engines have this one."""
    from ng_core.client.http import HttpClient  # Not at the top: validating a config imports this module.

    http = HttpClient(_PROBE_BYTES)
    try:
        reply = await http.send(f"{url}/server_info", None, {}, timeout=_PROBE_SECONDS)
    finally:
        await http.close()
    if reply.status != 401:
        fix = "leave out what changes its HTTP server in engine_args or engine_env"
        raise UsageError(f"{name} answers without its key, so this machine's other users could control it; {fix}")
