"""Call a server by its key."""

import asyncio
import contextlib
import time
from collections.abc import Iterable, Mapping
from typing import Any

from aiohttp import ClientWebSocketResponse

from ng_core.client.directory import HEAD, Directory, ServerInstance
from ng_core.client.http import HttpClient, HttpReply, NoReply, NotSent, UnreadableReply, proxy_for
from ng_core.client.retry import Refusals, backoff, parse_retry_after
from ng_core.jsontext import loads
from ng_core.protocol.body import ErrorReply
from ng_core.protocol.error_types import ErrorType
from ng_core.protocol.errors import MeshError
from ng_core.protocol.failure import with_progress
from ng_core.protocol.headers import EPISODE_ENDED, TOOL_PARTS
from ng_core.protocol.rollout import Rollout

_HEAD_SECONDS = 10
_OVERLOAD_PATIENCE = 3600
_OUTSIDE = "outside"


class Mesh:
    """An address book and the rules for calls between servers."""

    def __init__(self, directory: Directory) -> None:
        self._directory = directory
        self.head_url = directory.head_url
        self.max_body_bytes = directory.max_body_bytes
        # A reply holds a row and a response, each of which may be as large as the limit.
        max_reply_bytes = 2 * directory.max_body_bytes
        self._http = HttpClient(max_reply_bytes, own_user_only=not directory.trusts_other_users)
        self._external_http = HttpClient(max_reply_bytes)
        self.unreachable_timeout = directory.unreachable_timeout
        self._next_refresh = 0.0
        self.book: dict[str, list[ServerInstance]] = {}
        self._learn(directory.instances)

    @property
    def instances(self) -> list[ServerInstance]:
        return [instance for replicas in self.book.values() for instance in replicas]

    def replica_for(self, key: str, rollout: Rollout) -> ServerInstance:
        """The replica of a server that this rollout stays on."""
        replicas = self.book[key]
        if replicas[0].engines:
            # Each has its places in a row, so the same hash then spreads its rollouts evenly over its own engines.
            replicas = [replica for replica in replicas for _ in range(replica.engines or 1)]
        return replicas[rollout.replica(len(replicas))]

    async def aclose(self) -> None:
        await self._http.close()
        await self._external_http.close()

    async def call(
        self,
        key: str,
        path: str,
        body: bytes | None = None,
        *,
        method: str | None = None,
        rollout: Rollout | None = None,
        headers: Mapping[str, str] | None = None,
        replica: int = 0,
        wait: bool = True,
        outside: str | None = None,
    ) -> bytes:
        """POST `body`, or GET without one, and return the reply or raise MeshError.

        Only a request that was refused before it ran is sent again, and only if `wait`. With `outside`, the call goes
        to that URL, through any proxy and without a token, and `key` only names it in errors.
        """
        refusals: Refusals | None = None
        while True:
            if outside:
                instance = ServerInstance(process_name=key, server_type=_OUTSIDE, name=key, url=outside, external=True)
            else:
                instance = self.replica_for(key, rollout) if rollout else self.book[key][replica]
            try:
                reply = await self._send(instance, path, body, rollout, headers, method)
            except UnreadableReply as error:
                raise MeshError(ErrorType.BAD_REPLY, f"/{path.rpartition('/')[2]}: {error}", server=key) from None
            except NoReply as error:
                raise MeshError(ErrorType.CONNECTION_LOST, str(error), server=key) from None
            except NotSent as error:
                message = f"can't be reached at {instance.url or 'any known address'}: {error}"
                refusal = MeshError(ErrorType.UNREACHABLE, message, server=key)
                patience = self.unreachable_timeout
                await self._refresh_if_due()
            else:
                if reply.status < 300:
                    return reply.body
                refusal = _error_of(reply, key)
                patience = _OVERLOAD_PATIENCE
                if not is_refusal(refusal):
                    raise refusal
            if not wait:
                raise refusal
            refusals = refusals or Refusals()
            await refusals.outwait(refusal, patience)

    async def call_json(self, key: str, path: str, body: bytes | None = None, **options: Any) -> dict[str, Any]:
        data = await self.call(key, path, body, **options)
        with contextlib.suppress(ValueError):
            if isinstance(reply := loads(data), dict):
                return reply
        raise MeshError(ErrorType.BAD_REPLY, f"{path} did not answer with a JSON object", server=key)

    async def open_socket(self, key: str, path: str, rollout: Rollout) -> ClientWebSocketResponse | None:
        """A WebSocket to the rollout's replica, if that is a server of this mesh and takes one."""
        instance = self.replica_for(key, rollout)
        if instance.external or instance.url is None:
            return None
        return await self._http.open_socket(instance.url + path, rollout.headers() | self._authorization_for(instance))

    async def outwait_proxy(self, key: str) -> None:
        """While a server restarts, a proxy before it, such as Docker's, takes connections only to drop them."""
        with contextlib.suppress(TimeoutError, NotSent):
            async with asyncio.timeout(self.unreachable_timeout):
                while True:
                    with contextlib.suppress(NoReply):
                        await self._send(self.book[key][0], "/health", None)
                        return
                    await asyncio.sleep(backoff(2))

    async def call_head(self, path: str, body: bytes | None = None) -> Any:
        head = ServerInstance(process_name=HEAD, server_type=HEAD, name=HEAD, url=self.head_url, timeout=_HEAD_SECONDS)
        try:
            reply = await self._send(head, path, body)
            if reply.status >= 300:
                raise _error_of(reply, HEAD)
            return loads(reply.body)
        except (NotSent, NoReply, ValueError) as error:
            raise MeshError(
                ErrorType.UNREACHABLE, f"no head server answers at {self.head_url}: {error}", server=HEAD
            ) from None

    async def refresh(self) -> None:
        listed = await self.call_head("/server_instances")
        try:
            self._learn([ServerInstance.model_validate(instance) for instance in listed])
        except (ValueError, TypeError):
            raise MeshError(
                ErrorType.BAD_REPLY, f"{self.head_url} is not a Rollmesh head server", server=HEAD
            ) from None

    async def _refresh_if_due(self) -> None:
        if self.head_url and time.monotonic() >= self._next_refresh:
            self._next_refresh = time.monotonic() + 0.5
            with contextlib.suppress(MeshError):
                await self.refresh()

    def _learn(self, instances: Iterable[ServerInstance]) -> None:
        book: dict[str, list[ServerInstance]] = {}
        for instance in instances:
            book.setdefault(instance.process_name, []).append(instance)
        self.book |= book

    def _authorization_for(self, instance: ServerInstance) -> dict[str, str]:
        """A server that runs elsewhere gets its own token, and never the mesh's."""
        if instance.external:
            token = self._directory.external_tokens.get(instance.process_name)
        else:
            token = self._directory.token
        return {"authorization": f"Bearer {token}"} if token else {}

    async def _send(
        self,
        instance: ServerInstance,
        path: str,
        body: bytes | None,
        rollout: Rollout | None = None,
        extra: Mapping[str, str] | None = None,
        method: str | None = None,
    ) -> HttpReply:
        if instance.url is None:
            raise NotSent("it has not reported to the head server")
        key = instance.process_name
        headers = {"content-type": "application/json", **(rollout.headers() if rollout else {}), **(extra or {})}
        headers |= self._authorization_for(instance)
        if rollout and (jar := rollout.cookies.get(key)):
            headers["cookie"] = "; ".join(jar.values())
        url = instance.url + path
        proxy = proxy_for(instance.url) if instance.server_type == _OUTSIDE else None
        http = self._external_http if instance.external else self._http
        started = time.monotonic()
        reply = await http.send(url, body, headers, method=method, timeout=instance.timeout, proxy=proxy)
        if rollout:
            name = key + path if path == "/verify" else key
            rollout.waited[name] = rollout.waited.get(name, 0) + time.monotonic() - started
            if EPISODE_ENDED in reply.headers:
                rollout.ended = True
            if TOOL_PARTS in reply.headers:
                rollout.got_parts = True
        if rollout and instance.external:
            for cookie in reply.headers.getall("set-cookie", ()):
                rollout.cookies.setdefault(key, {})[cookie.partition("=")[0]] = cookie.partition(";")[0]
        return reply


def is_refusal(error: MeshError) -> bool:
    """Whether one of our servers has turned a call away before it ran, so that it can be sent again."""
    return error.status in (429, 503) and error.type != ErrorType.HTTP_ERROR


def _error_of(reply: HttpReply, key: str) -> MeshError:
    return error_in(reply.body, reply.status, key, parse_retry_after(reply.headers.get("retry-after")))


def error_in(body: bytes, status: int, key: str, retry_after: float | None = None) -> MeshError:
    """What the body of a failed call says."""
    try:
        told = ErrorReply.model_validate(loads(body))
    except ValueError:
        # Not our format: a foreign server or a proxy answered.
        return MeshError(
            ErrorType.UNAUTHORIZED if status == 401 else ErrorType.HTTP_ERROR,
            f"answered {status}: {body[:8192].decode(errors='replace')}",
            status=status,
            retryable=status >= 500 or status in (408, 410, 429),
            server=key,
            retry_after=retry_after,
        )
    error = MeshError(
        ErrorType(told.error.type),
        told.error.message,
        status=status,
        retryable=told.error.retryable,
        server=told.error.server or key,
        retry_after=retry_after,
    )
    progress = {name: value for name, value in told if name != "error" and value}
    return with_progress(error, **progress) if progress else error
