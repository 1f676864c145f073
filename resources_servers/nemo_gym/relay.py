"""The way from NeMo Gym's process to the mesh's model servers, which knows nothing of tokens, replicas or restarts.

Some of its servers score a rollout 0 when their judge fails, and others retry for ever. So the failure is also told
here to the rollout whose call has met it.
"""

import asyncio
import contextlib
import hmac
import secrets
import socket
from collections.abc import AsyncIterator, Iterator
from typing import TYPE_CHECKING

from ng_core.client.addresses import BACKLOG
from ng_core.config.schema import ModelRef
from ng_core.config.settings import LOOPBACK
from ng_core.jsontext import Json
from ng_core.protocol.body import Body
from ng_core.protocol.error_types import ErrorType
from ng_core.protocol.errors import MeshError
from ng_core.protocol.headers import NAMED_MODEL_ONLY
from ng_core.protocol.rollout import Rollout
from ng_core.server.base import Context, Server
from ng_core.server.call import Call, JsonReply
from ng_core.server.guard import Access, Audience
from ng_core.server.listen import listening
from ng_core.server.routes import Route
from resources_servers.nemo_gym.bodies import their_response
from resources_servers.nemo_gym.config import NemoGymConfig

if TYPE_CHECKING:
    from ng_core.client.mesh import Mesh

# NeMo Gym's own prefix, which it carries over from a call that it takes to those that it makes.
ROLLOUT_PREFIX = "/ng-rollout"


class ModelRelay(Server):
    def __init__(self, config: NemoGymConfig, context: Context, mesh: "Mesh") -> None:
        # A limit on calls is for the rollouts, which would otherwise wait for their own judges.
        super().__init__(config.model_copy(update={"max_concurrent": None}), context)
        self._mesh = mesh
        self._models = config.model_keys()
        self._secret = secrets.token_hex(16)
        self._waiting: dict[str, tuple[Rollout, asyncio.Future[MeshError]]] = {}

    @contextlib.asynccontextmanager
    async def serving(self) -> AsyncIterator[Json]:
        """Yields the models' blocks for NeMo Gym's config."""
        if not self._models:
            yield {}
            return
        with socket.create_server((LOOPBACK, 0), backlog=BACKLOG) as sock:
            async with listening(self, sock, Access(token=None, exposed=False)):
                yield {key: self._block(key, sock.getsockname()[1]) for key in self._models}

    @contextlib.contextmanager
    def watching(self, rollout: Rollout) -> Iterator[tuple[str, asyncio.Future[MeshError]]]:
        """Yields the prefix for one call to NeMo Gym, and the first failure of a model during that call."""
        name = secrets.token_hex(8)
        failure: asyncio.Future[MeshError] = asyncio.get_running_loop().create_future()
        self._waiting[name] = (rollout, failure)
        try:
            yield f"{ROLLOUT_PREFIX}/{name}", failure
        finally:
            del self._waiting[name]

    def routes(self) -> list[Route]:
        paths = ("/{secret}/{model}" + ROLLOUT_PREFIX + "/{name}/v1/{api:path}", "/{secret}/{model}/v1/{api:path}")
        return [Route("POST", path, self.ask, audience=Audience.ANYONE, check_path=self._admit) for path in paths]

    async def ask(self, body: Body, call: Call) -> JsonReply:
        """Pass a request on to a model."""
        named = call.path_params
        waiting = self._waiting.get(named.get("name", ""))
        rollout = waiting[0] if waiting else Rollout.of_request({})
        path = f"/v1/{named['api']}"
        reply = await self._mesh.call_json(
            named["model"], path, call.data, rollout=rollout, headers={NAMED_MODEL_ONLY: "true"}
        )
        return JsonReply(their_response(reply) if named["api"] == "responses" else reply)

    def note_failure(self, call: Call, error: MeshError) -> None:
        if not self._is_theirs(call):
            return
        # Further up, this type would mean the policy's context.
        if error.type == ErrorType.CONTEXT_LENGTH_EXCEEDED:
            error = MeshError(ErrorType.REQUEST_TOO_LONG, error.message, server=error.server)
        # A call that names no rollout may have been for any of those that wait.
        named = call.path_params.get("name")
        for name, (_, failure) in self._waiting.items():
            if named in (name, None) and not failure.done():
                failure.set_result(error)

    def _block(self, key: str, port: int) -> Json:
        # NeMo Gym joins `host` and `port` to a base URL and has no field for a path, so the path follows the port.
        address = {"entrypoint": "app.py", "host": LOOPBACK, "port": f"{port}/{self._secret}/{key}"}
        return {ModelRef.kind: {"rollmesh": address}}

    def _is_theirs(self, call: Call) -> bool:
        return hmac.compare_digest(call.path_params.get("secret", "").encode(), self._secret.encode())

    def _admit(self, call: Call) -> None:
        named = call.path_params
        is_known = named["model"] in self._models and named["api"] in ("responses", "chat/completions", "completions")
        if not (self._is_theirs(call) and is_known):
            raise MeshError(ErrorType.NOT_FOUND, "there is no such model or route")
