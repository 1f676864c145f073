"""Weights from the trainer's memory straight into a sampler's engines, over torch.distributed."""

import asyncio
import os
import secrets
import socket
import subprocess
import sys
from urllib.parse import urlsplit

from ng_core.client.addresses import is_loopback, route_to
from ng_core.config.settings import LOOPBACK
from ng_core.jsontext import dumps
from ng_core.protocol.weights import Broadcast, Receivers
from trainer_server.backends.base import Form
from trainer_server.distributed.invitation import ON_LOOPBACK
from trainer_server.weight_sync.source import WeightSource
from trainer_server.weight_sync.transport import Destination, Transport

_SENDER = (sys.executable, "-P", "-m", "trainer_server.weight_sync.broadcast_sender")
# The members of an NCCL group must agree on these.
_AS_IN_SGLANG = {"NCCL_CUMEM_ENABLE": "0", "NCCL_NVLS_ENABLE": "0"}


class BroadcastTransport(Transport):
    """The sender is a process, because killing it is the one sure way to end a broadcast for all who wait in it."""

    name = "by broadcast"
    is_durable = False

    def __init__(self, source: WeightSource, destination: Destination, *, through_the_host: bool) -> None:
        self._source = source
        self._destination = destination
        self._through_the_host = through_the_host
        self._sender: subprocess.Popen[bytes] | None = None
        self._address = ("", 0)

    async def stage(self) -> None:
        await self._source.share(Form(adapter=bool(self._destination.adapter)), on_gpu=not self._through_the_host)

    async def push(self, version: int) -> None:
        """Each replica's engines are a group of their own, so a node that fails holds up no other node's engines."""
        for replica in self._destination.replicas:
            await self._push_to(replica, version)

    async def _push_to(self, replica: int, version: int) -> None:
        mesh = self._destination.mesh
        key = self._destination.key
        receivers = Receivers.model_validate(await mesh.call_json(key, "/weights/receivers", replica=replica))
        shared = await self._source.invitation()
        try:
            peer = receivers.host or urlsplit(mesh.book[key][replica].url or "").hostname
            host, _ = await asyncio.to_thread(route_to, peer or LOOPBACK)
            if self._sender is None or self._sender.poll() is not None or host != self._address[0]:
                self.close()
                self._start(host)
            group = Broadcast(
                name=secrets.token_hex(8),
                host=self._address[0],
                port=self._address[1],
                backend="nccl" if receivers.takes_nccl and not self._through_the_host else "gloo",
                receivers=receivers.count,
                tensors=shared.tensors,
            )
            assert self._sender and self._sender.stdin
            order = dumps({"group": group.model_dump(), "shared": shared.model_dump()}) + b"\n"
            await asyncio.to_thread(self._sender.stdin.write, order)
            await self._destination.push(replica, version, broadcast=group, wait=False)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        if self._sender:
            with self._sender:
                self._sender.kill()
        self._sender = None

    def _start(self, host: str) -> None:
        """It listens only on the address by which this machine reaches the engines."""
        environment = _AS_IN_SGLANG | os.environ
        if is_loopback(host):
            environment |= ON_LOOPBACK
        with socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET) as door:
            self._address = door.getsockname()
            descriptor = door.fileno()
            self._sender = subprocess.Popen(
                [*_SENDER, str(descriptor)],
                bufsize=0,
                stdin=subprocess.PIPE,
                pass_fds=[descriptor],
                env=environment,
            )
