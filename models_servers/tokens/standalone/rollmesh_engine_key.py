"""Inside a launched engine: make it ask for the key that is in its environment.

The key can't be one of its arguments, because every user of the machine can read those.
"""

import hmac
import os
import runpy
import sys
from collections.abc import Awaitable, Callable
from typing import Any

KEY_VARIABLE = "ROLLMESH_ENGINE_KEY"


class RequireKey:
    """ASGI middleware for vLLM, whose own `--api-key` leaves open the routes that pause it and load weights."""

    def __init__(self, app: Callable[..., Awaitable[None]]) -> None:
        self._app = app
        self._expected = f"Bearer {os.environ[KEY_VARIABLE]}".encode()

    async def __call__(self, scope: dict[str, Any], receive: object, send: Callable[..., Awaitable[None]]) -> None:
        given = dict(scope.get("headers", ())).get(b"authorization", b"")
        if scope["type"] == "lifespan" or scope["path"] == "/health" or hmac.compare_digest(given, self._expected):
            await self._app(scope, receive, send)
        elif scope["type"] == "websocket":
            await send({"type": "websocket.close"})
        else:
            await send({"type": "http.response.start", "status": 401, "headers": []})
            await send({"type": "http.response.body", "body": b'{"error": "Unauthorized"}'})


def main() -> None:
    """Run the module that is named first, as `python -m` would, with `--api-key` added. SGLang has no variable."""
    module = sys.argv.pop(1)
    sys.argv.append(f"--api-key={os.environ[KEY_VARIABLE]}")
    runpy.run_module(module, run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    main()
