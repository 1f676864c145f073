"""The one HTTP client. `ng_core.mesh` calls our servers through it, and model servers their upstream."""

import asyncio
import socket
import urllib.request
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

import aiohttp
from multidict import CIMultiDictProxy

from ng_core.addresses import is_loopback

# Below uvicorn's default idle limit of 5 s, so that we drop a pooled connection before any server does.
_IDLE_SECONDS = 3
_CONNECT_SECONDS = 30


class NotSent(ConnectionError):
    """No connection was made, so nothing ran and the request can be sent again."""


class NoReply(ConnectionError):
    """The request may have run, but no whole reply came."""


@dataclass(frozen=True, slots=True)
class HttpReply:
    status: int
    headers: CIMultiDictProxy[str]
    body: bytes


class HttpClient:
    """No cookie jar, redirects or environment proxy: each could carry a token somewhere else."""

    def __init__(self, max_reply_bytes: int) -> None:
        self._max_reply_bytes = max_reply_bytes
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_IDLE_SECONDS, socket_factory=_probed_socket),
            cookie_jar=aiohttp.DummyCookieJar(),
            timeout=aiohttp.ClientTimeout(total=None, sock_connect=_CONNECT_SECONDS),
        )

    async def send(
        self,
        url: str,
        body: bytes | None,
        headers: Mapping[str, str],
        *,
        method: str | None = None,
        timeout: float | None = None,
        proxy: str | None = None,
    ) -> HttpReply:
        """POST `body`, or GET without one."""
        method = method or ("GET" if body is None else "POST")
        request = self._session.request(method, url, data=body, headers=headers, proxy=proxy, allow_redirects=False)
        chunks, size = [], 0
        try:
            async with asyncio.timeout(timeout) as deadline, request as reply:
                while size <= self._max_reply_bytes and (chunk := await reply.content.readany()):
                    chunks.append(chunk)
                    size += len(chunk)
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError, aiohttp.ClientHttpProxyError) as error:
            raise NotSent(str(error)) from None
        except (aiohttp.ClientError, OSError) as error:
            lost = f"the connection was lost ({type(error).__name__})"
            raise NoReply(f"no reply within {timeout:g} s (timeout)" if deadline.expired() else lost) from None
        if size > self._max_reply_bytes:
            raise NoReply(f"the reply is over {self._max_reply_bytes} bytes (max_body_bytes)")
        return HttpReply(reply.status, reply.headers, b"".join(chunks))

    async def close(self) -> None:
        await self._session.close()


def proxy_for(url: str) -> str | None:
    """The proxy that `HTTPS_PROXY`, `HTTP_PROXY` and `NO_PROXY` choose for a call out of the mesh."""
    parts = urlsplit(url)
    if is_loopback(parts.hostname or "") or urllib.request.proxy_bypass(parts.netloc.rpartition("@")[2]):
        return None
    proxy = urllib.request.getproxies().get(parts.scheme)
    return f"http://{proxy}" if proxy and "://" not in proxy else proxy


def _probed_socket(address: Any) -> socket.socket:
    """TCP keep-alive ends a wait on a machine that has vanished, about two minutes later."""
    sock = socket.socket(*address[:3])
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    if hasattr(socket, "TCP_KEEPIDLE"):
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 30)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 10)
    return sock
