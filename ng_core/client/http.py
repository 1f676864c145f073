"""The one HTTP client. `ng_core.client.mesh` calls our servers through it, and model servers their upstream."""

import asyncio
import errno
import io
import socket
import urllib.request
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit
from weakref import WeakSet

import aiohttp
from multidict import CIMultiDictProxy

from ng_core.client.addresses import is_loopback
from ng_core.socket_owners import SocketOwners

# Below uvicorn's default idle limit of 5 s, so that we drop a pooled connection before any server does.
_IDLE_SECONDS = 3
_CONNECT_SECONDS = 30
_CLOSE_SECONDS = 1
_MAX_HEADER_BYTES = 65536
# aiohttp sends a body of this size in pieces, if it is given a file.
_LARGE_BODY_BYTES = 2**20
# We ask for the first, but some gateways compress unasked.
_READABLE_ENCODINGS = ("identity", "gzip", "deflate")


class NotSent(ConnectionError):
    """No connection was made, so nothing ran and the request can be sent again."""


class NoReply(ConnectionError):
    """The request may have run, but no whole reply came."""


class UnreadableReply(NoReply):
    """A reply came, but too long or in an encoding that we don't read. The next one would be no different."""


@dataclass(slots=True)
class HttpReply:
    status: int
    headers: CIMultiDictProxy[str]
    body: bytes


# It gets a reply's status and headers with each piece of its body.
OnPiece = Callable[[HttpReply], Awaitable[None]]


class HttpClient:
    """It has no cookie jar, redirects or environment proxy, because each could carry a token somewhere else.

    With `own_user_only`, it sends nothing to a port of this machine that another user holds.
    """

    def __init__(self, max_reply_bytes: int, *, own_user_only: bool = False) -> None:
        self._owners = SocketOwners() if own_user_only else None
        self._max_reply_bytes = max_reply_bytes
        # A session needs a running event loop, so the first call makes it.
        self._session: aiohttp.ClientSession | None = None

    async def send(
        self,
        url: str,
        body: bytes | None,
        headers: Mapping[str, str],
        *,
        method: str | None = None,
        timeout: float | None = None,
        proxy: str | None = None,
        on_piece: OnPiece | None = None,
    ) -> HttpReply:
        """POST `body`, or GET without one. With `on_piece`, the reply's body goes there instead, as it arrives."""
        exchange = self._exchange(method or ("GET" if body is None else "POST"), url, body, headers, proxy, on_piece)
        if timeout is None:
            return await exchange
        try:
            async with asyncio.timeout(timeout):
                return await exchange
        except TimeoutError:
            raise NoReply(f"no reply within {timeout:g} s (timeout)") from None

    async def open_socket(self, url: str, headers: Mapping[str, str]) -> aiohttp.ClientWebSocketResponse | None:
        """A WebSocket, or None if the server can't be reached or has none there."""
        self._session = self._session or self._new_session()
        timeout = aiohttp.ClientWSTimeout(ws_close=_CLOSE_SECONDS)
        try:
            return await self._session.ws_connect(
                url, headers=headers, max_msg_size=self._max_reply_bytes, timeout=timeout
            )
        except (aiohttp.ClientError, OSError, _Distrusted):
            return None

    async def close(self) -> None:
        session = self._session
        self._session = None
        if session:
            await session.close()
        if self._owners:
            self._owners.close()

    async def _exchange(
        self,
        method: str,
        url: str,
        body: bytes | None,
        headers: Mapping[str, str],
        proxy: str | None,
        on_piece: OnPiece | None,
    ) -> HttpReply:
        self._session = self._session or self._new_session()
        data = io.BytesIO(body) if body and len(body) >= _LARGE_BODY_BYTES else body
        try:
            async with self._session.request(
                method, url, data=data, headers=headers, proxy=proxy, allow_redirects=False
            ) as reply:
                while on_piece and (piece := await reply.content.readany()):
                    await on_piece(HttpReply(reply.status, reply.headers, piece))
                return HttpReply(reply.status, reply.headers, await self._read(reply))
        except UnreadableReply:
            raise
        except _Distrusted as error:
            raise NotSent(f"{error}, so nothing was sent") from None
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError, aiohttp.ClientHttpProxyError) as error:
            raise NotSent(_why_not_connected(error)) from None
        except aiohttp.InvalidURL as error:
            raise NotSent(f"the URL is not valid: {error.description or 'check its host and port'}") from None
        except aiohttp.ClientResponseError as error:
            raise NoReply(f"the reply is not valid HTTP: {' '.join(error.message.split())[:200]}") from None
        except (aiohttp.ClientError, OSError) as error:
            raise NoReply(f"the connection was lost ({type(error).__name__})") from None

    async def _read(self, reply: aiohttp.ClientResponse) -> bytes:
        encoding = reply.headers.get("content-encoding") or "identity"
        if encoding.lower() not in _READABLE_ENCODINGS:
            raise UnreadableReply(f"the reply has Content-Encoding: {encoding[:80]}, which was not asked for")
        chunks: list[bytes] = []
        size = 0
        while not reply.content.at_eof():
            chunks.append(await reply.content.readany())
            size += len(chunks[-1])
            if size > self._max_reply_bytes:
                raise UnreadableReply(f"the reply is over {self._max_reply_bytes} bytes (max_body_bytes)")
        return b"".join(chunks)

    def _new_session(self) -> aiohttp.ClientSession:
        return aiohttp.ClientSession(
            connector=_Connector(self._owners),
            headers={"user-agent": "rollmesh", "accept-encoding": "identity"},
            cookie_jar=aiohttp.DummyCookieJar(),
            timeout=aiohttp.ClientTimeout(total=None, sock_connect=_CONNECT_SECONDS),
            max_field_size=_MAX_HEADER_BYTES,
        )


class _Distrusted(Exception):
    """It is no OSError, which aiohttp would take for a broken connection."""


class _Connector(aiohttp.TCPConnector):
    """With `owners`, it judges each new connection, since a port can change hands between a look at it and a call."""

    def __init__(self, owners: SocketOwners | None) -> None:
        super().__init__(limit=0, keepalive_timeout=_IDLE_SECONDS, socket_factory=_probed_socket)
        self._owners = owners
        self._trusted: WeakSet[asyncio.BaseProtocol] = WeakSet()

    async def connect(self, *arguments: Any, **options: Any) -> aiohttp.connector.Connection:
        connection = await super().connect(*arguments, **options)
        protocol = connection.protocol
        assert protocol is not None
        if self._owners is not None and protocol not in self._trusted:
            if reason := _distrust(self._owners, connection.transport):
                connection.close()
                raise _Distrusted(reason)
            self._trusted.add(protocol)
        return connection


def _distrust(owners: SocketOwners, transport: asyncio.Transport | None) -> str | None:
    here = transport.get_extra_info("sockname") if transport else None
    server = transport.get_extra_info("peername") if transport else None
    return owners.distrust(here, server) if here and server else "the connection was closed at once"


def _why_not_connected(error: Exception) -> str:
    if isinstance(error, aiohttp.ConnectionTimeoutError):
        return f"no connection within {_CONNECT_SECONDS} s"
    if isinstance(error, OSError) and error.errno == errno.EMFILE:
        return "the caller is at its limit of open files; raise `ulimit -n`, or run fewer rollouts at once"
    return str(error)


def _probed_socket(address: Any) -> socket.socket:
    """TCP keep-alive ends a wait on a machine that has vanished, about two minutes later."""
    sock = socket.socket(*address[:3])
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    if hasattr(socket, "TCP_KEEPIDLE"):
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 30)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 10)
    return sock


def proxy_for(url: str) -> str | None:
    """The proxy that `HTTPS_PROXY`, `HTTP_PROXY` and `NO_PROXY` choose for a call out of the mesh."""
    parts = urlsplit(url)
    if is_loopback(parts.hostname or "") or urllib.request.proxy_bypass(parts.netloc.rpartition("@")[2]):
        return None
    proxy = urllib.request.getproxies().get(parts.scheme)
    return f"http://{proxy}" if proxy and "://" not in proxy else proxy
