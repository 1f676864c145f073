"""Process settings that thousands of rollouts at once need."""

import contextlib
import gc
import resource


def raise_open_file_limit() -> None:
    """Each rollout holds a few sockets, and the usual soft limit is 1024. Children inherit this."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        wanted = 10240 if hard == resource.RLIM_INFINITY else min(hard, 2**20)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))


def tune_gc() -> None:
    """What has been loaded by now stays, so it need not be scanned again."""
    gc.freeze()
