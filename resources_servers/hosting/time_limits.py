"""Times a tool's call, and stops one that has run past the limit that the tool declares."""

import asyncio
import contextlib
import ctypes
import gc
import sqlite3
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from itertools import takewhile
from traceback import walk_stack
from types import FrameType, ModuleType
from typing import Any

from ng_core.environment import Environment

_TICK_SECONDS = 0.05
# Above this share of a processor, the server counts as computing.
_BUSY_SHARE = 0.1
_MAX_OBJECTS_SEARCHED = 20_000
_LEAD_TO_OTHER_ROLLOUTS = (ModuleType, FrameType, threading.local, threading.Thread, asyncio.AbstractEventLoop)


class _Overrun(BaseException):
    """It is raised inside the tool, and passes through an `except Exception` there."""


class StoppableCall:
    """A `def` method's call, which another thread can time and ask to stop."""

    def __init__(self, method: Callable[[], Any], environment: Environment[Any]) -> None:
        self._method = method
        self._environment = environment
        self._lock = threading.Lock()
        self._thread: int | None = None
        self._processor_time_before = 0.0

    def __call__(self) -> Any:
        try:
            try:
                self._processor_time_before = time.thread_time()
                self._thread = threading.get_ident()
                return self._method()
            finally:
                with self._lock:
                    self._thread = None
                    # One that has not been raised yet must not hit the thread's next call.
                    _raise_in(threading.get_ident(), None)
        except _Overrun:
            return None

    def processor_time(self) -> float | None:
        """Seconds that it has computed for. None unless it is running."""
        with self._lock:
            if self._thread is None:
                return None
            if not hasattr(time, "pthread_getcpuclockid"):  # On macOS, so all of its time counts there.
                return 0.0
            return time.clock_gettime(time.pthread_getcpuclockid(self._thread)) - self._processor_time_before

    def stop(self) -> bool:
        """Python code stops at once, and so does SQLite. Other native code stops when it has returned.

        Return whether the rollout has a connection that only this thread may use.
        """
        with self._lock:
            if self._thread is None:
                return False
            connections = list(self._connections_of(self._thread))
            _raise_in(self._thread, _Overrun)
            for connection in connections:
                with contextlib.suppress(sqlite3.ProgrammingError):  # It is closed.
                    connection.interrupt()
            return bool(connections)

    def _connections_of(self, thread: int) -> Iterator[sqlite3.Connection]:
        """Those that the call's variables and the rollout's attributes lead to, but not by way of what is shared."""
        environment = self._environment
        frames = (frame for frame, _ in walk_stack(sys._current_frames()[thread]))
        of_the_call = takewhile(lambda frame: frame.f_code is not StoppableCall.__call__.__code__, frames)
        waiting = deque([*(value for frame in of_the_call for value in frame.f_locals.values()), environment])
        seen = {id(environment.shared), id(environment.config), id(environment.task)}
        while waiting and len(seen) < _MAX_OBJECTS_SEARCHED:
            if id(value := waiting.popleft()) in seen or not gc.is_tracked(value):
                continue
            seen.add(id(value))
            if isinstance(value, sqlite3.Connection):
                # One that any thread may use could be running another rollout's query.
                if _is_bound_to_its_thread(value):
                    yield value
            elif value is environment or not (callable(value) or isinstance(value, _LEAD_TO_OTHER_ROLLOUTS)):
                waiting += gc.get_referents(value)


async def ends_within(call: "asyncio.Future[Any]", seconds: float, in_thread: StoppableCall | None = None) -> bool:
    """Time in which others hold the call up does not count, because that is not the model's doing."""
    computed = 0.0
    while seconds > 0 and not call.done():
        started = time.monotonic()
        server_before = time.process_time()
        await asyncio.wait([call], timeout=_TICK_SECONDS)
        # A longer tick shows that the whole server was held up.
        elapsed = min(time.monotonic() - started, 2 * _TICK_SECONDS)
        if in_thread is None:
            seconds -= elapsed
        elif (now := in_thread.processor_time()) is not None:
            # A thread that waits for the interpreter's lock wakes now and then, and one that sleeps does not.
            is_competing = now > computed and time.process_time() - server_before > _BUSY_SHARE * elapsed
            seconds -= now - computed if is_competing else elapsed
            computed = now
    return call.done()


def _is_bound_to_its_thread(connection: sqlite3.Connection) -> bool:
    try:
        connection.cursor()
    except sqlite3.ProgrammingError:
        return True
    return False


def _raise_in(thread: int, error: type[BaseException] | None) -> None:
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), ctypes.py_object(error) if error else None)
