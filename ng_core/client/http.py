"""The one HTTP client. `ng_core.client.mesh` calls our servers through it, and model servers their upstream.

A call to a plain `http://` URL takes a connection of our own pool. TLS, proxies and URLs that need quoting go through
aiohttp, which is loaded only then: importing it would be a third of a server's start.
"""

import asyncio
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from ng_core.client import connections
from ng_core.client.addresses import is_loopback
from ng_core.client.connections import HttpReply, NoReply, NotSent, UnreadableReply
from ng_core.socket_owners import SocketOwners

if TYPE_CHECKING:
    import aiohttp

__all__ = ["HttpClient", "HttpReply", "NoReply", "NotSent", "UnreadableReply", "proxy_for"]

_PLAIN_URL = re.compile(r"http://(([\w.-]+)(?::(\d{1,5}))?)(/[\w./~?=&-]*)", re.ASCII)


class HttpClient:
    """No cookie jar, redirects or environment proxy: each could carry a token somewhere else.

    With `own_user_only`, it sends nothing to a port of this machine that another user holds.
    """

    def __init__(self, max_reply_bytes: int, *, own_user_only: bool = False) -> None:
        self._owners = SocketOwners() if own_user_only else None
        self._max_reply_bytes = max_reply_bytes
        self._pool = connections.Pool(max_reply_bytes, self._owners)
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
    ) -> HttpReply:
        """POST `body`, or GET without one."""
        method = method or ("GET" if body is None else "POST")
        plain = None if proxy else _PLAIN_URL.fullmatch(url)
        if plain and (port := int(plain[3] or 80)) < 65536 and (head := _head(method, plain, headers, body)):
            reply = self._pool.exchange((plain[2], port), head, body or b"", repeatable=method != "POST")
        else:
            reply = self._through_aiohttp(method, url, body, headers, proxy)
        if timeout is None:
            return await reply
        try:
            async with asyncio.timeout(timeout):
                return await reply
        except TimeoutError:
            raise NoReply(f"no reply within {timeout:g} s (timeout)") from None

    async def close(self) -> None:
        self._pool.close_idle()
        if self._owners:
            self._owners.close()
        if self._session:
            await self._session.close()

    async def _through_aiohttp(
        self, method: str, url: str, body: bytes | None, headers: Mapping[str, str], proxy: str | None
    ) -> HttpReply:
        import aiohttp

        self._session = self._session or aiohttp.ClientSession(
            connector=_connector(self._owners),
            cookie_jar=aiohttp.DummyCookieJar(),
            auto_decompress=False,
            timeout=aiohttp.ClientTimeout(total=None, sock_connect=connections.CONNECT_SECONDS),
        )
        # Left to itself, aiohttp would offer whatever it finds a library for.
        headers = {name: value for name, value in headers.items() if name.lower() != "accept-encoding"}
        headers["accept-encoding"] = "gzip, deflate"
        request = self._session.request(method, url, data=body, headers=headers, proxy=proxy, allow_redirects=False)
        chunks, size = [], 0
        try:
            async with request as reply:
                while size <= self._max_reply_bytes and (chunk := await reply.content.readany()):
                    chunks.append(chunk)
                    size += len(chunk)
        except _Refused as refused:
            raise NotSent(str(refused)) from None
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError, aiohttp.ClientHttpProxyError) as error:
            raise connections.not_sent(error) from None
        except (aiohttp.ClientError, OSError) as error:
            raise NoReply(f"the connection was lost ({type(error).__name__})") from None
        if size > self._max_reply_bytes:
            raise connections.too_long(self._max_reply_bytes)
        return connections.decoded(
            HttpReply(reply.status, reply.headers.copy(), b"".join(chunks)), self._max_reply_bytes
        )


class _Refused(Exception):
    """It carries a `NotSent` through aiohttp, which would take an OSError for a broken connection."""


def _connector(owners: SocketOwners | None) -> "aiohttp.TCPConnector":
    import aiohttp

    class Connector(aiohttp.TCPConnector):
        async def connect(self, *arguments: Any, **options: Any) -> aiohttp.connector.Connection:
            connection = await super().connect(*arguments, **options)
            if owners and connection.transport:
                try:
                    connections.refuse_other_users(owners, connection.transport)
                except NotSent as error:
                    connection.close()
                    raise _Refused(error) from None
            return connection

    return Connector(limit=0, keepalive_timeout=connections.IDLE_SECONDS, socket_factory=connections.probed_socket)


def _head(method: str, url: re.Match[str], given: Mapping[str, str], body: bytes | None) -> bytes | None:
    """The request line and the headers, unless one holds a control character."""
    headers = {"host": url[1], "user-agent": "rollmesh"} | {name.lower(): value for name, value in given.items()}
    headers["accept-encoding"] = "identity"
    if body is not None or method != "GET":
        headers["content-length"] = str(len(body or b""))
    lines = [f"{method} {url[4]} HTTP/1.1", *map(": ".join, headers.items()), "", ""]
    return "\r\n".join(lines).encode() if "".join(lines).isprintable() else None


def proxy_for(url: str) -> str | None:
    """The proxy that `HTTPS_PROXY`, `HTTP_PROXY` and `NO_PROXY` choose for a call out of the mesh."""
    parts = urlsplit(url)
    if is_loopback(parts.hostname or ""):
        return None
    import urllib.request

    if urllib.request.proxy_bypass(parts.netloc.rpartition("@")[2]):
        return None
    proxy = urllib.request.getproxies().get(parts.scheme)
    return f"http://{proxy}" if proxy and "://" not in proxy else proxy
