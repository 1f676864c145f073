"""Choose the Ray cluster. Ray reads some of these variables on import, so this comes first."""

import contextlib
import logging
import os
import socket
from pathlib import Path
from urllib.parse import urlsplit

from ng_core.protocol.errors import UsageError

logger = logging.getLogger(__name__)


def choose_cluster(configured: str | None) -> None:
    address = configured or os.environ.get("RAY_ADDRESS") or _started_here() or "local"
    if address == "local":
        logger.info("Starting Ray on this machine")
        # Ray runs the code of anyone who can reach it. Whatever its name says, this keeps it on loopback.
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
        # Other users reach loopback too. A `disabled` in the environment was meant for some other cluster.
        os.environ["RAY_AUTH_MODE"] = "token"
    elif address != "auto":
        _probe(address)
    os.environ["RAY_ADDRESS"] = address
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")


def temporary_folder() -> Path:
    """Ray makes its own folder in this one."""
    return Path(os.environ.get("RAY_TMPDIR") or os.environ.get("TMPDIR") or "/tmp")


def _started_here() -> str | None:
    """The address that this user's `ray start` has left. Anyone can write there, and a cluster gets our secrets."""
    with contextlib.suppress(OSError), (temporary_folder() / "ray" / "ray_current_cluster").open() as file:
        if os.fstat(file.fileno()).st_uid == os.getuid():
            return file.read().strip()
    return None


def _probe(address: str) -> None:
    """Ray itself would go on trying for minutes."""
    if "://" in address:
        raise UsageError("run this command on a node of the Ray cluster, and give cluster.ray_address as HOST:PORT")
    try:
        parts = urlsplit(f"//{address}")
        socket.create_connection((parts.hostname, parts.port or 0), 15).close()
    except (OSError, ValueError) as error:
        fix = "set cluster.ray_address to its head's HOST:PORT, or to `local` to have one started"
        raise UsageError(f"no Ray cluster answers at {address} ({error}); {fix}") from None
