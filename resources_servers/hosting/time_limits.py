"""Stops a tool's call that has run past the time limit that the tool declares."""

import asyncio
import contextlib
import ctypes
import sqlite3
import sys
import threading
import time
from collections.abc import Callable, Iterator
from traceback import walk_stack
from typing import Any

_TICK_SECONDS = 0.02


class _Overrun(BaseException):
    """It is raised inside the tool, and passes through an `except Exception` there."""


async def ends_within(call: "asyncio.Future[Any]", seconds: float) -> bool:
    """The time for which this whole process is held up does not count, because that is not the model's doing."""
    while seconds > 0 and not call.done():
        started = time.monotonic()
        await asyncio.wait([call], timeout=_TICK_SECONDS)
        seconds -= min(time.monotonic() - started, 2 * _TICK_SECONDS)
    return call.done()


class StoppableCall:
    """A `def` method's call, which another thread can ask to stop."""

    def __init__(self, method: Callable[[], Any], owner: object) -> None:
        self._method = method
        self._owner = owner
        self._lock = threading.Lock()
        self._thread: int | None = None

    def __call__(self) -> Any:
        try:
            try:
                self._thread = threading.get_ident()
                return self._method()
            finally:
                with self._lock:
                    self._thread = None
                    # One that has not been raised yet must not hit the thread's next call.
                    _raise_in(threading.get_ident(), None)
        except _Overrun:
            return None

    def stop(self) -> None:
        """Python code stops at once, and so does SQLite. Other native code stops when it has returned."""
        with self._lock:
            if self._thread is None:
                return
            _raise_in(self._thread, _Overrun)
            for connection in self._connections_in_use(self._thread):
                with contextlib.suppress(sqlite3.ProgrammingError):  # It is closed.
                    connection.interrupt()

    def _connections_in_use(self, thread: int) -> Iterator[sqlite3.Connection]:
        values = list(vars(self._owner).values())
        for frame, _ in walk_stack(sys._current_frames()[thread]):
            values += frame.f_locals.values()
        for value in values:
            connection = value.connection if isinstance(value, sqlite3.Cursor) else value
            # One that any thread may use could be running another rollout's query.
            if isinstance(connection, sqlite3.Connection) and _is_bound_to_its_thread(connection):
                yield connection


def _is_bound_to_its_thread(connection: sqlite3.Connection) -> bool:
    try:
        connection.cursor()
    except sqlite3.ProgrammingError:
        return True
    return False


def _raise_in(thread: int, error: type[BaseException] | None) -> None:
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), ctypes.py_object(error) if error else None)
