"""Pooled connections for plain HTTP/1.1, parsed by httptools. `ng_core.client.http` says which calls take them.

A rollout makes seven calls, and through aiohttp they cost as much CPU as all the rest of it.
"""

import asyncio
import errno
import itertools
import socket
import time
import zlib
from collections import defaultdict, deque
from dataclasses import dataclass
from typing import Any

import httptools
from aiohappyeyeballs import start_connection
from multidict import CIMultiDict

from ng_core.socket_owners import SocketOwners

# Below uvicorn's default idle limit of 5 s, so that we drop a pooled connection before any server does.
IDLE_SECONDS = 3
CONNECT_SECONDS = 30
_HEADER_BYTES = 65536
Address = tuple[str, int]


class NotSent(ConnectionError):
    """No connection was made, so nothing ran and the request can be sent again."""


class NoReply(ConnectionError):
    """The request may have run, but no whole reply came."""


class UnreadableReply(NoReply):
    """A reply came, but too long or in an encoding that we don't read. The next one would be no different."""


@dataclass(slots=True)
class HttpReply:
    status: int
    headers: CIMultiDict[str]
    body: bytes


class Pool:
    """With `owners`, it keeps no connection to another user's listener."""

    def __init__(self, max_reply_bytes: int, owners: SocketOwners | None) -> None:
        self._owners = owners
        self._max_reply_bytes = max_reply_bytes
        # The longest idle first.
        self._idle: defaultdict[Address, deque[_Connection]] = defaultdict(deque)
        self._sweep: asyncio.TimerHandle | None = None
        self._lookups: dict[Address, asyncio.Task[Any]] = {}
        self._turns = itertools.count()

    async def exchange(self, address: Address, head: bytes, body: bytes, *, repeatable: bool) -> HttpReply:
        if connection := self._take(address):
            try:
                return await self._use(connection, address, head, body)
            except NoReply:
                if not repeatable:  # Otherwise the server may just have closed it as idle.
                    raise
        return await self._use(await self._connect(address), address, head, body)

    def close_idle(self, seconds: float = 0) -> None:
        cutoff = time.monotonic() - seconds
        for address, idle in list(self._idle.items()):
            while idle and idle[0].idle_since <= cutoff:
                idle.popleft().transport.abort()
            if not idle:
                del self._idle[address]

    def _take(self, address: Address) -> "_Connection | None":
        idle = self._idle.get(address)
        while idle and time.monotonic() - idle[-1].idle_since < IDLE_SECONDS:
            if not (connection := idle.pop()).transport.is_closing():
                return connection
        return None

    async def _use(self, connection: "_Connection", address: Address, head: bytes, body: bytes) -> HttpReply:
        try:
            reply = await connection.ask(head, body)
        except BaseException:
            connection.transport.abort()  # Which also tells the server to cancel the work.
            raise
        connection.idle_since = time.monotonic()
        self._idle[address].append(connection)
        self._sweep = self._sweep or asyncio.get_running_loop().call_later(IDLE_SECONDS, self._sweep_on)
        return reply

    def _sweep_on(self) -> None:
        self.close_idle(IDLE_SECONDS)
        self._sweep = asyncio.get_running_loop().call_later(1, self._sweep_on) if self._idle else None

    async def _connect(self, address: Address) -> "_Connection":
        loop = asyncio.get_running_loop()
        try:
            async with asyncio.timeout(CONNECT_SECONDS):
                found = await self._look_up(address)
                sock = await start_connection(found, happy_eyeballs_delay=0.25, socket_factory=probed_socket)
                _, connection = await loop.create_connection(lambda: _Connection(self._max_reply_bytes), sock=sock)
        except (OSError, UnicodeError) as error:
            if getattr(error, "errno", None) == errno.EMFILE:
                self.close_idle()
            raise not_sent(error) from None
        if self._owners:
            refuse_other_users(self._owners, connection.transport)
        return connection

    async def _look_up(self, address: Address) -> Any:
        """Connections take turns at a name's addresses. They share a lookup, because only a few can run at once."""

        def forget(lookup: asyncio.Task[Any]) -> None:
            del self._lookups[address]
            if not lookup.cancelled():
                lookup.exception()  # Or it would be logged, if every caller has left.

        if address not in self._lookups:
            loop = asyncio.get_running_loop()
            self._lookups[address] = loop.create_task(loop.getaddrinfo(*address, type=socket.SOCK_STREAM))
            self._lookups[address].add_done_callback(forget)
        found = await asyncio.shield(self._lookups[address])
        first = next(self._turns) % len(found)
        return found[first:] + found[:first]


class _Connection(asyncio.Protocol):
    """One request at a time. The `on_` methods are the parser's callbacks."""

    transport: asyncio.Transport
    idle_since: float

    def __init__(self, max_reply_bytes: int) -> None:
        self._max_reply_bytes, self._loop = max_reply_bytes, asyncio.get_running_loop()
        self._parser = httptools.HttpResponseParser(self)
        # What aiohttp forgives too. None of it moves the end of a reply.
        self._parser.set_dangerous_leniencies(
            lenient_headers=True, lenient_optional_cr_before_lf=True, lenient_spaces_after_chunk_size=True
        )
        self._reply: asyncio.Future[HttpReply] | None = None
        self._received = 0
        self.on_message_begin()

    def ask(self, head: bytes, body: bytes) -> asyncio.Future[HttpReply]:
        if self.transport.is_closing():
            raise NotSent("the connection was closed at once")
        self._reply, self._received, self._status = self._loop.create_future(), 0, 0
        self.transport.writelines((head, body))
        return self._reply

    def connection_made(self, transport: Any) -> None:
        self.transport = transport

    def data_received(self, data: bytes) -> None:
        self._received += len(data)
        if self._reply is None:
            self.transport.abort()
        elif self._received > self._max_reply_bytes + _HEADER_BYTES:
            self._end(too_long(self._max_reply_bytes))
        elif not self._status and self._received - len(data) > _HEADER_BYTES:
            self._end(NoReply(f"the reply's headers are over {_HEADER_BYTES} bytes"))
        else:
            try:
                self._parser.feed_data(data)
            except (httptools.HttpParserError, httptools.HttpParserUpgrade):  # Any error in a callback too.
                self._end(NoReply("the reply is not valid HTTP"))
                self.transport.abort()

    def eof_received(self) -> None:
        """A reply that states no length ends with its connection."""
        if self._status and "content-length" not in self._headers and "transfer-encoding" not in self._headers:
            self.on_message_complete()

    def connection_lost(self, error: Exception | None) -> None:
        self._end(NoReply(f"the connection was lost ({type(error).__name__ if error else 'closed by the server'})"))
        del self._parser  # It refers back to us, and cycles are collected rarely.

    def on_message_begin(self) -> None:
        self._status, self._headers, self._chunks = 0, CIMultiDict[str](), list[bytes]()

    def on_header(self, name: bytes, value: bytes) -> None:
        if not self._status:  # Otherwise it is a trailer.
            self._headers.add(name.decode("latin-1"), value.decode(errors="replace"))

    def on_headers_complete(self) -> None:
        self._status = self._parser.get_status_code()

    def on_body(self, chunk: bytes) -> None:
        self._chunks.append(chunk)

    def on_message_complete(self) -> None:
        if self._status < 200:  # The real reply follows.
            return
        body = b"".join(self._chunks)
        self._chunks.clear()
        try:
            self._end(decoded(HttpReply(self._status, self._headers, body), self._max_reply_bytes))
        except NoReply as error:
            self._end(error)
        # A server may refuse a request before it has read all of it.
        if not self._parser.should_keep_alive() or self.transport.get_write_buffer_size():
            self.transport.abort()

    def _end(self, outcome: HttpReply | NoReply) -> None:
        reply, self._reply = self._reply, None
        if reply is None or reply.done():
            self.transport.abort()
        elif isinstance(outcome, HttpReply):
            reply.set_result(outcome)
        else:
            reply.set_exception(outcome)


def decoded(reply: HttpReply, max_bytes: int) -> HttpReply:
    """The reply with its body as the server meant it. Some gateways compress unasked."""
    if reply.body and "content-encoding" in reply.headers:
        encoding = ", ".join(reply.headers.getall("content-encoding")).strip().lower()
        if encoding in ("gzip", "x-gzip", "deflate"):
            try:
                reply.body = _inflated(reply.body, encoding, max_bytes)
            except zlib.error:
                raise NoReply(f"the reply is not valid HTTP: its body is no whole {encoding} stream") from None
        elif encoding not in ("", "identity"):
            raise UnreadableReply(f"the reply has Content-Encoding: {encoding[:80]}, which was not asked for")
    if len(reply.body) > max_bytes:
        raise too_long(max_bytes)
    return reply


def _inflated(body: bytes, encoding: str, max_bytes: int) -> bytes:
    """It stops one byte past `max_bytes`."""
    # Many servers leave out the zlib header that `deflate` should have.
    bare = encoding == "deflate" and body[:1] and body[0] & 0xF != zlib.DEFLATED
    decoder = zlib.decompressobj(-zlib.MAX_WBITS if bare else zlib.MAX_WBITS | 32)
    plain = decoder.decompress(body, max_bytes + 1)
    if body and len(plain) <= max_bytes and (decoder.unused_data or not decoder.eof):
        raise zlib.error("not one whole stream")
    return plain


def refuse_other_users(owners: SocketOwners, transport: asyncio.Transport) -> None:
    """The connection itself is judged, since a port can change hands between a look at it and a call."""
    here = transport.get_extra_info("sockname")
    server = transport.get_extra_info("peername")
    reason = owners.distrust(here, server) if here and server else "the connection was closed at once"
    if reason:
        transport.abort()
        raise NotSent(f"{reason}, so nothing was sent")


def too_long(max_reply_bytes: int) -> NoReply:
    return UnreadableReply(f"the reply is over {max_reply_bytes} bytes (max_body_bytes)")


def not_sent(error: Exception) -> NotSent:
    if getattr(error, "errno", None) == errno.EMFILE:
        return NotSent("the caller is at its limit of open files; raise `ulimit -n`, or run fewer rollouts at once")
    return NotSent(str(error) or f"no connection within {CONNECT_SECONDS} s")


def probed_socket(address: Any) -> socket.socket:
    """TCP keep-alive ends a wait on a machine that has vanished, about two minutes later."""
    sock = socket.socket(*address[:3])
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    if hasattr(socket, "TCP_KEEPIDLE"):
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 30)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 10)
    return sock
