"""A program that imports an environment once, and forks a server of it for each caller on a Unix socket.

Most environments allow one session in a process, and some seed the process-wide random generators. A caller sends a
seed and gets the server's address. The server lives until the caller hangs up, and this program until its stdin closes.
"""

import gc
import importlib
import json
import os
import random
import secrets
import socket
import socketserver
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import uvicorn
from pydantic import ValidationError
from pydantic_core import InitErrorDetails, PydanticCustomError
from starlette.types import ASGIApp, Receive, Scope, Send

_MAX_WAITING_CALLERS = 1024


class _Forks(socketserver.ForkingMixIn, socketserver.UnixStreamServer):
    # The caller limits them.
    max_children = sys.maxsize
    request_queue_size = _MAX_WAITING_CALLERS
    web: uvicorn.Config
    token: str


class _Rollout(socketserver.StreamRequestHandler):
    """It runs in the forked process."""

    server: _Forks

    def handle(self) -> None:
        self.server.socket.close()
        _seed_generators(json.loads(self.rfile.readline()))
        listener = socket.create_server(("127.0.0.1", 0))
        address = {"port": listener.getsockname()[1], "token": self.server.token, "pid": os.getpid()}
        self.wfile.write(json.dumps(address).encode() + b"\n")
        _exit_after(self.rfile.read)
        uvicorn.Server(self.server.web).run([listener])


def main(folder: Path, app_name: str, socket_path: str) -> None:
    _import_openenv_without_its_web_interface()
    app = _import_app(folder, app_name)
    if threading.active_count() > 1:
        sys.exit("It starts threads when it is imported, which a fork would lack. Start it yourself, and set env_url.")
    _keep_validation_errors_serializable()
    # Callers take the socket's file as the sign that it listens, but binding makes the file first.
    forks = _Forks(f"{socket_path}.{os.getpid()}", _Rollout)
    os.rename(f"{socket_path}.{os.getpid()}", socket_path)
    forks.token = secrets.token_hex(16)
    forks.web = uvicorn.Config(
        _only_with(forks.token, app), interface="asgi3", log_level="warning", ws_ping_interval=None
    )
    forks.web.load()
    # The collector would write to every object, and so copy the memory that forks share.
    gc.freeze()
    _exit_after(lambda: os.read(0, 1))
    forks.serve_forever()


def _import_openenv_without_its_web_interface() -> None:
    """OpenEnv takes that module as optional, and its Gradio is two thirds of the time that the import takes."""
    name = "openenv.core.env_server.web_interface"
    sys.modules[name] = None  # type: ignore[assignment]
    importlib.import_module("openenv.core.env_server")
    del sys.modules[name]


def _import_app(folder: Path, app_name: str) -> ASGIApp:
    """Environments import their own files both as `..models` and as `models`."""
    sys.path[:0] = [str(folder), str(folder.parent)]
    module_name, _, name = app_name.partition(":")
    module = importlib.import_module(f"{folder.name}.{module_name}")
    if not Path(module.__file__ or "").is_relative_to(folder):
        sys.exit(f"Its folder has the name of another package, {folder.name}. Rename the folder.")
    app: ASGIApp = getattr(module, name)
    return app


def _keep_validation_errors_serializable() -> None:
    """If an action's own validator raises ValueError, OpenEnv can't write its reply, and ends the session instead."""
    http_server: Any = importlib.import_module("openenv.core.env_server.http_server")
    deserialize = http_server.deserialize_action

    def deserialize_action(*arguments: Any) -> Any:
        try:
            return deserialize(*arguments)
        except ValidationError as error:
            problems = [
                InitErrorDetails(type=PydanticCustomError(p["type"], p["msg"]), loc=p["loc"], input=arguments[0])
                for p in error.errors()
            ]
            raise ValidationError.from_exception_data(error.title, problems) from None

    http_server.deserialize_action = deserialize_action


def _only_with(token: str, app: ASGIApp) -> ASGIApp:
    """Other users of this machine can reach the port."""
    expected = f"Bearer {token}".encode()

    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        given = dict(scope.get("headers", ())).get(b"authorization", b"")
        if scope["type"] == "lifespan" or secrets.compare_digest(given, expected):
            await app(scope, receive, send)
        elif scope["type"] == "websocket":
            await send({"type": "websocket.close"})
        else:
            await send({"type": "http.response.start", "status": 401})
            await send({"type": "http.response.body"})

    return guarded


def _seed_generators(seed: int | None) -> None:
    """Otherwise every fork would draw the same numbers from numpy."""
    random.seed(seed)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(random.Random(seed).getrandbits(32))


def _exit_after(wait: Callable[[], object]) -> None:
    def watch() -> None:
        try:
            wait()
        finally:
            os._exit(0)

    threading.Thread(target=watch, daemon=True).start()


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2], sys.argv[3])
