"""Loads a task once, and forks for each rollout, because Inspect can run only one evaluation in a process.

The server sends the config on the control socket and gets the task's entries. Then it sends a socket for each rollout.
"""

import contextlib
import gc
import importlib
import os
import shutil
import signal
import socket
import sys
import tempfile
import threading
import time
import traceback
from dataclasses import asdict
from pathlib import Path

from agent_servers.inspect_agent.config import InspectConfig
from agent_servers.inspect_agent.runner import CLEANUP_SECONDS, Order
from agent_servers.inspect_agent.task import LoadedTask
from ng_core.jsontext import Json, dumps, loads
from ng_core.protocol.error_types import ErrorType
from ng_core.protocol.errors import MeshError, UsageError

# Inspect reads .env files, but only for the variables that are not set.
_ENVIRONMENT = {
    "INSPECT_TELEMETRY": "",
    "INSPECT_DISPLAY": "none",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}
# An evaluation imports these when it first needs them, which would take each rollout seconds.
_LATE_IMPORTS = ("inspect_ai.agent._acp.server", "openai.resources.chat", "rich.markdown")


def main() -> None:
    with tempfile.TemporaryDirectory(prefix="rollmesh-inspect-") as folder:
        # Inspect deletes this file when it exits, so it must be one of our own, and never the null device.
        trace = Path(folder, "trace.log")
        os.environ.update(_ENVIRONMENT, INSPECT_TRACE_FILE=str(trace))
        _load_and_serve(socket.socket(fileno=int(sys.argv[1])), trace)


def _load_and_serve(control: socket.socket, trace: Path) -> None:
    try:
        task = LoadedTask(InspectConfig.model_validate(_read_line(control)))
    except Exception as error:
        reason = str(error) if isinstance(error, UsageError) else f"loading failed: {type(error).__name__}: {error}"
        control.sendall(dumps({"refusal": reason}) + b"\n")
        return
    control.sendall(dumps({"entries": [asdict(entry) for entry in task.samples.entries]}) + b"\n")
    for module in _LATE_IMPORTS:
        with contextlib.suppress(ImportError):
            importlib.import_module(module)
    # A child's garbage collection would otherwise copy all the memory that it shares with this process.
    gc.freeze()
    # The system then reaps the children, and `wait` returns when the last has ended.
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while descriptors := socket.recv_fds(control, 1, 1)[1]:
        trace.write_bytes(b"")  # Nobody reads it, and it would grow with each rollout.
        with socket.socket(fileno=descriptors[0]) as connection:
            if os.fork() == 0:
                control.close()
                _serve_and_exit(task, connection)
    with contextlib.suppress(ChildProcessError):
        os.wait()


def _serve_and_exit(task: LoadedTask, connection: socket.socket) -> None:
    folder = tempfile.mkdtemp(prefix="rollmesh-inspect-")
    try:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        connection.set_inheritable(False)
        order = Order.model_validate(_read_line(connection))
        threading.Thread(target=_stop_when_closed, args=(connection, folder), daemon=True).start()
        reply = _play(task, order, folder)
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        shutil.rmtree(folder, ignore_errors=True)
        connection.sendall(dumps(reply))
        connection.shutdown(socket.SHUT_WR)
    finally:
        _exit(folder)


def _play(task: LoadedTask, order: Order, folder: str) -> Json:
    try:
        return {"episode": task.play(order, folder)}
    except MeshError as error:
        return {"error": error.to_json()}
    except Exception as error:
        traceback.print_exc()
        return {"error": MeshError(ErrorType.ENVIRONMENT_ERROR, f"{type(error).__name__}: {error}").to_json()}


def _stop_when_closed(connection: socket.socket, folder: str) -> None:
    """Inspect removes its sandboxes after Ctrl-C."""
    with contextlib.suppress(OSError):
        connection.recv(1)
    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)
    time.sleep(CLEANUP_SECONDS)
    _exit(folder)


def _exit(folder: str) -> None:
    try:
        shutil.rmtree(folder, ignore_errors=True)
        sys.stdout.flush()
    finally:
        os._exit(0)


def _read_line(connection: socket.socket) -> Json:
    with connection.makefile("rb") as lines:
        message: Json = loads(lines.readline())
        return message


if __name__ == "__main__":
    main()
