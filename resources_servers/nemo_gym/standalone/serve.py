"""Run one of NeMo Gym's servers as its own `python app.py` would, but on a socket that only Rollmesh can use.

The orders come as one line of JSON on stdin, which keeps secrets out of the arguments. If the server can't start, the
reason goes to stdout. What the server itself prints goes to stderr.
"""

import difflib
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
from itertools import chain
from pathlib import Path
from typing import Any

import uvicorn

App = Callable[[Any, Any, Any], Awaitable[None]]
_RAY_STORE_BYTES = 2**29
_CONFIG_FOLDERS = ("resources_servers", "responses_api_agents", "environments", "benchmarks")


class UnknownField(Exception):
    """The config has a field that the server would ignore."""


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


def checking_fields(load: Callable[[type], Any], fields: list[str], server: Path) -> Any:
    """NeMo Gym ignores a field that it does not know, so a misspelt judge would leave the policy to judge itself."""

    def load_config(cls: type) -> Any:
        config = load(cls)
        known = type(config).model_fields
        accepted = {*known, *(field.alias for field in known.values()), *(config.model_extra or ())}
        for name in fields:
            if name not in accepted and not is_in_its_own_files(name, server):
                hint = "".join(f"; did you mean '{near}'?" for near in difflib.get_close_matches(name, known, 1))
                raise UnknownField(f"it has no field '{name}'{hint}")
        return config

    return classmethod(load_config)


def is_in_its_own_files(name: str, server: Path) -> bool:
    """Some of those set fields that nothing reads."""
    root = server.parents[1]
    files = (file for folder in _CONFIG_FOLDERS for file in (root / folder).rglob("*.yaml"))
    texts = (file.read_text(errors="replace") for file in chain(server.rglob("*.yaml"), files))
    return any(f" {server.name}:" in text and f" {name}:" in text for text in texts)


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
        utilities = vars(importlib.import_module("nemo_gym.server_utils"))
        utilities["initialize_ray"] = start_ray
        base = utilities["BaseServer"]
        load = base.load_config_from_global_config.__func__
        base.load_config_from_global_config = checking_fields(load, orders["fields"], Path.cwd())
        runpy.run_path(orders["program"], run_name="__main__")
    except UnknownField as error:
        print(error, file=report, flush=True)
        os._exit(1)
    except Exception as error:
        traceback.print_exc()
        print(f"{type(error).__name__}: {error}"[:2000], file=report, flush=True)
        os._exit(1)


if __name__ == "__main__":
    main()
