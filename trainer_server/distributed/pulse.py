"""A byte each second from every rank, by which the trainer tells a frozen rank from a busy one."""

import os
import signal
import threading
import time
from collections.abc import Sequence
from multiprocessing.connection import Connection, wait

SILENT_SECONDS = 45
_BEAT_SECONDS = 1


def start_beating(line: Connection) -> None:
    """Call this before any thread starts.

    Python's own signal handler writes the byte. It needs no GIL, which a library may hold for minutes.
    """
    # A copy, which stays open while the interpreter shuts down.
    descriptor = os.dup(line.fileno())
    os.set_blocking(descriptor, False)
    signal.signal(signal.SIGALRM, lambda *_: None)
    signal.set_wakeup_fd(descriptor, warn_on_full_buffer=False)
    # Only this idle thread takes the signal, so that no call of gloo's, NCCL's or CUDA's is interrupted.
    threading.Thread(target=threading.Event().wait, name="pulse", daemon=True).start()
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGALRM])
    signal.setitimer(signal.ITIMER_REAL, _BEAT_SECONDS, _BEAT_SECONDS)


def wait_for_silence(lines: Sequence[Connection], seconds: int = SILENT_SECONDS) -> bool:
    """Return True once a line has been silent for that long, and False if one closes.

    It counts its own looks, not the clock, so ranks that were suspended along with this process are not blamed.
    """
    missed = dict.fromkeys(lines, 0)
    while max(missed.values()) * _BEAT_SECONDS < seconds:
        time.sleep(_BEAT_SECONDS)
        try:
            heard = wait(lines, timeout=0)
            if not all(os.read(line.fileno(), 4096) for line in lines if line in heard):
                return False
        except (OSError, ValueError):
            return False
        missed = {line: 0 if line in heard else count + 1 for line, count in missed.items()}
    return True
