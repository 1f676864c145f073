"""The launcher's side of Ray: the connection, room on the nodes, and processes there."""

import asyncio
import contextlib
import logging
import os
import signal
import tempfile
from collections.abc import Iterator
from typing import Any, NamedTuple

import ray
from ray.exceptions import RayActorError, RayError, RayTaskError
from ray.util.placement_group import placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from ng_core.protocol.errors import RunError, UsageError
from rollmesh.launch.process import MAX_LINE, ending
from rollmesh.launch.ray_actor import ServerHost
from rollmesh.launch.ray_address import temporary_folder

logger = logging.getLogger(__name__)
# Not 0, so that a node that offers no CPUs, as a cluster's head often does, gets no server.
_CPUS = 0.01
# Each node has a resource that is named after its address, and any share of it pins an actor there.
_PIN = 0.001
_PATIENCE_SECONDS = 15


@contextlib.contextmanager
def connection() -> Iterator[str]:
    """Join or start the cluster that RAY_ADDRESS names. Yields this node's address."""
    handler = signal.getsignal(signal.SIGTERM)
    with contextlib.ExitStack() as held:
        try:
            options = {}
            if os.environ["RAY_ADDRESS"] == "local":
                # Ray's usual folder, which has its sockets and logs, is open to every user.
                private = tempfile.TemporaryDirectory(prefix="ray", dir=temporary_folder(), ignore_cleanup_errors=True)
                # Ray opens up the folder that it is given, but not the one above.
                options["_temp_dir"] = os.path.join(held.enter_context(private), "r")
            ray.init(include_dashboard=False, log_to_driver=False, logging_level=logging.ERROR, **options)
        except (OSError, RuntimeError, ValueError, RayError) as error:
            raise UsageError(f"can't join the Ray cluster: {error}") from None
        held.callback(ray.shutdown)
        # Ray's own would exit without saving a run.
        signal.signal(signal.SIGTERM, handler)
        yield ray.util.get_node_ip_address()


def live_nodes() -> list[dict[str, float]]:
    """The resources of each node that takes servers."""
    return [node["Resources"] for node in usable_nodes()]


def usable_nodes() -> list[dict[str, Any]]:
    return [node for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]


class Need(NamedTuple):
    """What a node of a plan must have. Without an address, Ray chooses the machine."""

    gpus: int
    address: str | None = None

    @property
    def bundle(self) -> dict[str, float]:
        return {"CPU": _CPUS, "GPU": self.gpus} | ({f"node:{self.address}": _PIN} if self.address else {})

    def __str__(self) -> str:
        node = f"the node at {self.address}" if self.address else "a node"
        return f"{node} with {self.gpus} free GPUs" if self.gpus else node


class Host:
    """Room on some node. When that node is lost, Ray finds another."""

    def __init__(self, wanted: str, **options: Any) -> None:
        self._wanted = wanted
        self._options = {"num_cpus": _CPUS, "scheduling_strategy": "SPREAD"} | options
        self._actor: Any = None
        self._address = ""
        self._lock = asyncio.Lock()

    @classmethod
    def at(cls, address: str) -> "Host":
        return cls(f"the node at {address}", resources={f"node:{address}": _PIN})

    @classmethod
    def reserved(cls, needs: dict[int, Need]) -> dict[int, "Host"]:
        """A host for each of these nodes of a plan. Ray reserves their GPUs all at once."""
        group = placement_group([need.bundle for need in needs.values()], "SPREAD")
        hosts = {}
        for bundle, (node, need) in enumerate(needs.items()):
            strategy = PlacementGroupSchedulingStrategy(group, bundle)
            hosts[node] = cls(str(need), num_gpus=need.gpus, scheduling_strategy=strategy)
        return hosts

    async def actor(self, timeout: float) -> tuple[Any, str]:
        """A live actor, and its node's address."""
        notice = asyncio.get_running_loop().call_later(_PATIENCE_SECONDS, logger.info, "Waiting for %s", self._wanted)
        try:
            async with asyncio.timeout(timeout), self._lock:
                while self._actor is None:
                    await self._create()
                return self._actor, self._address
        except TimeoutError:
            raise RunError(f"Ray did not find {self._wanted} within startup_timeout") from None
        finally:
            notice.cancel()

    def lose(self, actor: Any) -> None:
        # Its node may only be cut off, and come back.
        ray.kill(actor)
        if self._actor is actor:
            self._actor = None

    async def stop_listening(self, name: str) -> None:
        if self._actor is not None:
            with contextlib.suppress(RayError):
                await self._actor.stop_listening.remote(name)

    async def clear(self, state_dir: str) -> None:
        if self._actor is not None:
            with contextlib.suppress(RayError, TimeoutError):
                await asyncio.wait_for(self._actor.clear.remote(state_dir), 3)

    async def _create(self) -> None:
        # Each process keeps one thread waiting for its output.
        actor = ray.remote(ServerHost).options(max_concurrency=1024, enable_task_events=False, **self._options).remote()
        try:
            self._address = await actor.address.remote()
            self._actor = actor
        except RayActorError as error:
            if error.actor_init_failed:
                cause = str(error).strip().splitlines()[-1]
                raise UsageError(f"every Ray node needs this version of Rollmesh, but one says: {cause}") from None
            # Ray chose a node that it did not yet know to be dead.
            ray.kill(actor)
            await asyncio.sleep(1)


async def answer(call: Any) -> Any:
    """An actor's result, or its own error without Ray's traceback around it."""
    try:
        return await call
    except RayTaskError as error:
        raise error.cause from None


class RayProcess:
    def __init__(self, host: Host, actor: Any, address: str, pid: int) -> None:
        self._host = host
        self._actor = actor
        self._address = address
        self.pid = pid
        self.reports = asyncio.StreamReader(MAX_LINE)
        self.logs = asyncio.StreamReader(MAX_LINE)
        self._following = asyncio.create_task(self._follow())

    async def wait(self) -> str:
        return await asyncio.shield(self._following)

    def terminate(self) -> None:
        self._actor.terminate.remote(self.pid)

    def kill(self) -> None:
        if not self._following.done():
            self._actor.kill.remote(self.pid)

    def close(self) -> None:
        self._following.cancel()

    async def _follow(self) -> str:
        try:
            while True:
                reports, logs, code = await self._actor.read.remote(self.pid)
                self.reports.feed_data(reports)
                self.logs.feed_data(logs)
                if code is not None:
                    return ending(code)
        except RayError:
            self._host.lose(self._actor)
            return f"was lost with its Ray worker on the node at {self._address}"
        finally:
            self.reports.feed_eof()
            self.logs.feed_eof()
