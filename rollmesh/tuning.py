"""Process settings that thousands of rollouts at once need."""

import atexit
import contextlib
import gc
import logging
import resource

_SPARE_FILES = 128


def raise_open_file_limit() -> None:
    """Each rollout holds a few sockets, and the usual soft limit is 1024. Children inherit this."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        wanted = 10240 if hard == resource.RLIM_INFINITY else min(hard, 2**20)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))


def within_open_file_limit(at_once: int) -> int:
    """As many of these rollouts as can run at once, if the servers have this process's limit."""
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    if (most := max(1, (limit - _SPARE_FILES) // 2)) < at_once:
        fix = f"for {at_once}, raise `ulimit -Hn` to {2 * at_once + _SPARE_FILES}"
        logging.getLogger(__name__).warning(f"The limit of {limit} open files allows {most} rollouts at once; {fix}.")
    return min(at_once, most)


def relax_gc() -> None:
    """A process of our own calls this before its heavy imports. Importing `rollmesh` leaves a user's process alone.

    Imports and parsed JSON make few cycles, yet at the default threshold the garbage collector keeps scanning them,
    and it scans everything again at exit.
    """
    gc.set_threshold(20_000, 10, 10)
    atexit.register(gc.freeze)


def tune_gc() -> None:
    """What has been loaded by now stays, so it need not be scanned again."""
    gc.freeze()
