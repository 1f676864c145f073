"""Sending exported weights straight into a sampler's engines, over torch.distributed."""

import asyncio
import os
import secrets
import socket
import subprocess
import sys
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from ng_core.client.addresses import route_to
from ng_core.config.settings import LOOPBACK
from ng_core.jsontext import dumps
from ng_core.modeling.weights import check_finite, tensors_in
from ng_core.protocol.errors import MeshError

if TYPE_CHECKING:
    from ng_core.client.mesh import Mesh

_SENDER = (sys.executable, "-P", "-m", "trainer_server.weight_sync.broadcast_sender")
# The members of an NCCL group must agree on these.
_AS_IN_SGLANG = {"NCCL_CUMEM_ENABLE": "0", "NCCL_NVLS_ENABLE": "0"}


class Broadcaster:
    """The sender is a process, because killing it is the one sure way to end a broadcast for all who wait in it."""

    def __init__(self, mesh: "Mesh", key: str, *, through_the_host: bool) -> None:
        self._mesh, self._key, self._through_the_host = mesh, key, through_the_host
        self._sender: subprocess.Popen[bytes] | None = None

    async def push(self, folder: Path, version: int) -> None:
        try:
            await asyncio.to_thread(check_finite, folder)
        except ValueError as error:
            raise MeshError("bad_weights", str(error)) from None
        receivers = await self._mesh.call_json(self._key, "/weights/receivers")
        try:
            if self._sender is None or self._sender.poll() is not None:
                self.close()
                await self._start(receivers["host"] or urlsplit(self._mesh.book[self._key][0].url or "").hostname)
            backend = "nccl" if receivers["takes_nccl"] and not self._through_the_host else "gloo"
            group = {"name": secrets.token_hex(8), "backend": backend, "receivers": receivers["count"]}
            group |= {"host": self._address[0], "port": self._address[1], "tensors": tensors_in(folder)}
            assert self._sender and self._sender.stdin
            await asyncio.to_thread(self._sender.stdin.write, dumps(group | {"folder": str(folder)}) + b"\n")
            await self._mesh.call(self._key, "/weights", dumps({"version": version, "broadcast": group}), wait=False)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        if self._sender:
            with self._sender:
                self._sender.kill()
        self._sender = None

    async def _start(self, peer: str | None) -> None:
        """Its store listens only on the address by which this machine reaches the engines."""
        host, _ = await asyncio.to_thread(route_to, peer or LOOPBACK)
        with socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET) as door:
            self._address, descriptor = door.getsockname(), door.fileno()
            self._sender = subprocess.Popen(
                [*_SENDER, str(descriptor)],
                bufsize=0,
                stdin=subprocess.PIPE,
                pass_fds=[descriptor],
                env=_AS_IN_SGLANG | os.environ,
            )
