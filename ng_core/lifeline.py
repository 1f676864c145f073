"""Tie a process group's life to a pipe, so that it ends with its owner, even after a `kill -9`."""

import contextlib
import fcntl
import os
import signal


def kill_on_close(read_end: int, group: int) -> None:
    """Have Linux kill `group` when the pipe's other end closes. It works while the group is stopped or busy."""
    if hasattr(fcntl, "F_SETSIG"):
        fcntl.fcntl(read_end, fcntl.F_SETOWN, -group)
        fcntl.fcntl(read_end, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(read_end, fcntl.F_SETFL, fcntl.fcntl(read_end, fcntl.F_GETFL) | os.O_ASYNC)


def kill_group(group: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(group, signal.SIGKILL)
