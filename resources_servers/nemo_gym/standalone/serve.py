"""Run one of NeMo Gym's servers as its own `python app.py` would, but on a socket that only Rollmesh can use.

The orders come as one line of JSON on stdin, which keeps secrets out of the arguments. If the server can't start, the
reason goes to stdout. What the server itself prints goes to stderr.
"""

import hmac
import importlib
import json
import os
import runpy
import socket
import sys
import traceback
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

import uvicorn

App = Callable[[Any, Any, Any], Awaitable[None]]
_RAY_STORE_BYTES = 2**29


def guarded(app: App, secret: str) -> App:
    """NeMo Gym lets in anyone who can reach the port."""
    expected = f"Bearer {secret}".encode()

    async def guard(scope: Any, receive: Any, send: Any) -> None:
        given = dict(scope.get("headers", ())).get(b"authorization", b"")
        if scope["type"] == "lifespan" or hmac.compare_digest(given, expected):
            await app(scope, receive, send)
        else:
            await send({"type": "http.response.start", "status": 401})
            await send({"type": "http.response.body"})

    return guard


def serve(orders: dict[str, Any], app: App, **options: Any) -> None:
    os.dup2(2, 1)
    # With this, calls to a judge name the rollout that they are for. Not every server adds it itself.
    app = importlib.import_module("nemo_gym.rollout_correlation").RolloutContextMiddleware(app)
    options["log_level"] = "warning"
    config = uvicorn.Config(guarded(app, orders["secret"]), **options)
    uvicorn.Server(config).run(sockets=[socket.socket(fileno=orders["socket_fd"])])


def start_ray() -> None:
    """For the few servers that use it. NeMo Gym's call would start a dashboard, or join any cluster that runs here."""
    ray = importlib.import_module("ray")
    ray.init("local", include_dashboard=False, object_store_memory=_RAY_STORE_BYTES, ignore_reinit_error=True)


def main() -> None:
    orders = json.loads(sys.stdin.readline())
    report = os.fdopen(os.dup(1), "w")
    # What it prints while it starts is about its own launcher and limits.
    os.dup2(2 if orders["verbose"] else os.open(os.devnull, os.O_WRONLY), 1)
    os.set_inheritable(orders["socket_fd"], False)
    os.environ["NEMO_GYM_CONFIG_PATH"] = orders["key"]
    os.environ["NEMO_GYM_CONFIG_DICT"] = orders["config"]
    sys.path.insert(0, os.getcwd())
    uvicorn.run = partial(serve, orders)
    try:
        vars(importlib.import_module("nemo_gym.server_utils"))["initialize_ray"] = start_ray
        runpy.run_path(orders["program"], run_name="__main__")
    except Exception as error:
        traceback.print_exc()
        print(f"{type(error).__name__}: {error}"[:2000], file=report, flush=True)
        os._exit(1)


if __name__ == "__main__":
    main()
