"""One writer for a run's files."""

import fcntl


def try_lock(descriptor: int, *, shared: bool = False) -> bool:
    """False if another process holds it. It lasts until the file is closed."""
    try:
        fcntl.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:
        pass  # Some network file systems have no locks.
    return True
