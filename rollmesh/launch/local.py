"""The local launcher: a socket and a supervised process for each replica of the chosen servers."""

import asyncio
import logging
import shutil
import socket
from collections.abc import Awaitable, Callable, Collection, Coroutine
from contextlib import AsyncExitStack
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypeVar

from ng_core.client.addresses import http_url, with_host
from ng_core.client.directory import Directory, ServerInstance, directory, reached_from
from ng_core.client.mesh_token import mesh_token, names_shared_mesh
from ng_core.config.cluster_settings import NodeEnvironment
from ng_core.config.fingerprint import server_fingerprint
from ng_core.config.load import MeshConfig
from ng_core.fingerprint import Fingerprint
from ng_core.jsontext import Json
from ng_core.protocol.errors import UsageError
from ng_core.scrubbing import Scrubber
from ng_core.socket_owners import owners_are_known
from rollmesh.launch import state_folder
from rollmesh.launch.layout import bind, host_of, is_exposed, label, needs_token, replicas_of
from rollmesh.launch.log_sink import LogSink
from rollmesh.launch.orders import Orders
from rollmesh.launch.process import LocalProcess, Process
from rollmesh.launch.replica import Replica
from rollmesh.tuning import raise_open_file_limit

if TYPE_CHECKING:
    from ng_core.config.devices import Slot

logger = logging.getLogger(__name__)
Result = TypeVar("Result")


class Launcher:
    """Entering starts the servers named by `keys`, and leaving stops them. It keeps `instances` up to date."""

    always_exposed = False
    replica_type = Replica

    def __init__(
        self,
        config: MeshConfig,
        instances: list[ServerInstance],
        keys: Collection[str],
        log_sink: LogSink,
        log_dir: Path,
        *,
        free_ports: bool = False,
        head_url: str | None = None,
        describe_again: Callable[[], list[ServerInstance]] | None = None,
    ) -> None:
        # For a config that holds too little to take fingerprints from.
        self._describe_again = describe_again
        self.instances = instances
        self.own = [instance for instance in instances if instance.process_name in keys and not instance.external]
        self._config = config
        self._log_sink = log_sink
        self._log_dir = log_dir
        self._free_ports = free_ports
        self._head_url = head_url
        if missing := [problem for key in keys for problem in config.servers[key].missing_extras]:
            raise UsageError("\n".join(missing))
        self.token = mesh_token(config.settings, create=self.always_exposed or needs_token(config))
        self.scrub = log_sink.scrub = Scrubber({*config.scrub.secrets, self.token or ""})
        self.state_dir = state_folder.new_name(log_dir)
        self._local_urls: dict[str, str] = {}
        self._held = AsyncExitStack()
        self._sockets: dict[str, socket.socket] = {}
        self._supervisors: dict[Replica, asyncio.Task[None]] = {}
        # Whatever else lasts as long as the servers.
        self._helpers: list[asyncio.Task[None]] = []

    async def __aenter__(self) -> Self:
        raise_open_file_limit()
        self._log_placement()
        async with AsyncExitStack() as held:
            try:
                self._log_dir.mkdir(parents=True, exist_ok=True)
                held.enter_context(state_folder.holding(self.state_dir))
            except OSError as error:
                raise UsageError(f"can't make the log folder {self._log_dir}: {error.strerror}") from None
            await self._prepare(held)
            replicas = await self._give_addresses(self.own)
            self._held = held.pop_all()
        self._supervise(replicas)
        # Let the processes start before the caller blocks the loop with imports of its own.
        await asyncio.sleep(0.01)
        return self

    async def __aexit__(self, *_: object) -> None:
        for task in self._tasks:
            task.cancel()
        async with self._held:
            await asyncio.gather(*self._tasks, return_exceptions=True)

    async def during(self, work: Coroutine[Any, Any, Result]) -> Result:
        """Await `work`, unless a server is given up first."""
        task = asyncio.create_task(work)
        try:
            done, _ = await asyncio.wait([task, *self._tasks], return_when=asyncio.FIRST_COMPLETED)
            for supervisor in done - {task}:
                supervisor.result()
            return task.result()
        finally:
            task.cancel()
            await asyncio.wait([task])

    async def until_ready(self) -> None:
        for replica in self._supervisors:
            await self.during(replica.was_ready.wait())

    def changes_of(self, keys: Collection[str]) -> list[str]:
        """How the code and files of these servers differ from those that they began with."""
        firsts = (instance for instance in self.own if instance.process_name in keys and not instance.replica)
        return [f"{instance.process_name}: {change}" for instance in firsts for change in self._changes_of(instance)]

    async def restart(self, keys: Collection[str], config: MeshConfig) -> None:
        """Stop these servers, and start them as a config places them that differs in nothing else.

        A replica that stays on its node keeps its address. Others come and go, so `keys` must include their callers.
        """
        stopping = [replica for replica in self._supervisors if replica.instance.process_name in keys]
        for replica in stopping:
            self._supervisors[replica].cancel()
        await asyncio.gather(*(self._supervisors[replica] for replica in stopping), return_exceptions=True)
        for replica in stopping:
            del self._supervisors[replica]
            # A model would look for the weights that it was last sent, and those have gone with their trainer.
            if replica.instance.server_type == "responses_api_models":
                await asyncio.to_thread(shutil.rmtree, self.state_dir / replica.name, ignore_errors=True)

        self._config = config
        self._log_placement()
        firsts = [replica.instance for replica in stopping if not replica.instance.replica]
        starting = [instance for first in firsts for instance in self._replicas_of(first)]
        for listed in (self.own, self.instances):
            listed[:] = [instance for instance in listed if instance.process_name not in keys] + starting
        await self._drop_addresses()
        self._supervise(await self._give_addresses(starting))

    def directory(self, *callers: str) -> Directory:
        """The servers as this machine reaches them, with the tokens of those that `callers` refer to."""
        servers = self._config.servers
        urls = ((instance, self._local_urls.get(label(instance), instance.url)) for instance in self.instances)
        tokens = {key: servers[key].valid.token for caller in callers for key in reached_from(caller, self.instances)}
        # Only a trainer compares fingerprints.
        compares = any(servers[key].kind == "trainer_server" for key in callers)
        blank: Json = {} if compares else {"fingerprint": Fingerprint()}
        return directory(
            self._config.settings,
            instances=[
                i.model_copy(update={"url": url and with_host(url, None), "public_url": i.url, **blank})
                for i, url in urls
            ],
            head_url=self._head_url,
            token=self.token,
            trusts_other_users=self._trusts_other_users(),
            external_tokens={key: token.get_secret_value() for key, token in tokens.items() if token},
        )

    def _trusts_other_users(self) -> bool:
        # Where nobody can be told apart, the ports that this launcher holds itself are still known to be ours.
        holds_all_ports = self._head_url is None
        return names_shared_mesh(self._config.settings) or (holds_all_ports and not owners_are_known())

    @property
    def _tasks(self) -> list[asyncio.Task[None]]:
        return [*self._supervisors.values(), *self._helpers]

    def _supervise(self, replicas: list[Replica]) -> None:
        self._supervisors |= {replica: asyncio.create_task(replica.supervise()) for replica in replicas}

    def _log_placement(self) -> None:
        if placement := self._config.placement:
            logger.info("%s", "\n".join(placement.lines()))

    def _replicas_of(self, first: ServerInstance) -> list[ServerInstance]:
        return replicas_of(first, self._config)

    async def _prepare(self, held: AsyncExitStack) -> None:
        """What goes on `held` is released once the servers have stopped."""
        held.callback(lambda: self._close_sockets(set(self._sockets)))

    async def _give_addresses(self, instances: list[ServerInstance]) -> list[Replica]:
        replicas = []
        for instance in instances:
            host = self._host_of(instance)
            environment = self._variables_of(instance) | self._devices_of(instance)
            if label(instance) not in self._sockets:
                self._sockets[label(instance)] = bind(host, self._port_of(instance), instance.process_name)
            sock = self._sockets[label(instance)]
            self._note_address(instance, host, sock.getsockname()[1])
            replicas.append(self._replica(instance, partial(self._start, instance, sock.fileno(), environment)))
        return replicas

    async def _drop_addresses(self) -> None:
        """Close those of replicas that are gone, where a caller would wait for ever."""
        self._close_sockets(self._sockets.keys() - set(map(label, self.own)))

    def _close_sockets(self, names: set[str]) -> None:
        for name in names:
            self._sockets.pop(name).close()

    async def _start(self, instance: ServerInstance, socket_fd: int, environment: dict[str, str]) -> Process:
        orders = self._orders(instance, self._host_of(instance), socket_fd)
        return await LocalProcess.start(self._python_of(instance), label(instance), orders, environment)

    def _devices_of(self, instance: ServerInstance) -> dict[str, str]:
        if not self._config.placement:
            return {}
        from ng_core.config.cluster import visible_gpus

        key = instance.process_name
        slots = self._slots_of(instance)
        visible = visible_gpus()
        if node := max((slot.node for slot in slots), default=0):
            raise UsageError(f"{key} is placed on node {node}, and only +launcher=ray reaches other nodes")
        gpus = slots[instance.replica].gpus if slots else ()
        if gpus and max(gpus) >= len(visible):
            fix = "check CUDA_VISIBLE_DEVICES, or change cluster.n_gpus_per_node and the placement"
            raise UsageError(f"{key} is placed on GPU {max(gpus)}, but this machine shows {len(visible)} GPUs; {fix}")
        return {"CUDA_VISIBLE_DEVICES": ",".join(visible[index] for index in gpus)}

    def _slots_of(self, instance: ServerInstance) -> "list[Slot]":
        placed = self._config.placement and self._config.placement.servers.get(instance.process_name)
        return placed.slots if placed else []

    def _node_environment_of(self, instance: ServerInstance) -> NodeEnvironment | None:
        plan = self._config.placement
        if not (plan and (labels := plan.labels.get(instance.process_name))):
            return None
        node = self._slots_of(instance)[instance.replica].node
        return plan.cluster.environment_on(node, labels, self._config.settings.cluster.node_groups)

    def _variables_of(self, instance: ServerInstance) -> dict[str, str]:
        environment = self._node_environment_of(instance)
        return environment.variables if environment else {}

    def _host_of(self, instance: ServerInstance) -> str:
        return host_of(self._config.servers[instance.process_name].valid, self._config.settings)

    def _python_of(self, instance: ServerInstance) -> str | None:
        own: str | None = self._config.servers[instance.process_name].launch_fields().get("python")
        environment = self._node_environment_of(instance)
        return own or (environment.python_interpreter_path if environment else None)

    def _port_of(self, instance: ServerInstance) -> int:
        server = self._config.servers[instance.process_name].valid
        # A public URL leads to the configured port, so that one stays.
        fixed = server.public_url or not self._free_ports
        return server.port + instance.replica if server.port and fixed else 0

    def _note_address(self, instance: ServerInstance, host: str, port: int) -> None:
        url = self._local_urls[label(instance)] = http_url(host, port)
        if not self._config.servers[instance.process_name].valid.public_url:
            instance.url = url

    def _orders(self, instance: ServerInstance, host: str, socket_fd: int) -> Orders:
        spec = self._config.servers[instance.process_name]
        settings = self._config.settings
        assert spec.source
        return Orders(
            key=spec.key,
            replica=instance.replica,
            source=spec.source,
            fields=spec.launch_fields() | ({"engines": instance.engines} if instance.engines else {}),
            fingerprint=instance.fingerprint,
            socket_fd=socket_fd,
            exposed=is_exposed(host, spec.valid.public_url),
            directory=self.directory(spec.key),
            secrets=list(self._log_sink.scrub.secrets),
            state_dir=str(self.state_dir / label(instance)),
            log_level=settings.log_level,
            max_nesting=settings.max_nesting,
            outlasts_sigterm=any(own.server_type == "trainer_server" for own in self.own),
        )

    def _replica(self, instance: ServerInstance, start: Callable[[], Awaitable[Process]]) -> Replica:
        python = self._python_of(instance)
        log_file = self._log_dir / f"{label(instance)}.log"
        changes = partial(self._changes_of, instance)
        return self.replica_type(instance, start, python, self._config.settings, self._log_sink, log_file, changes)

    def _changes_of(self, instance: ServerInstance) -> list[str]:
        """How a server's code and files differ from those that it began with."""
        try:
            if self._describe_again:
                now = next(i for i in self._describe_again() if i.process_name == instance.process_name).fingerprint
            else:
                now = server_fingerprint(self._config.servers[instance.process_name], self._config)
        except OSError as error:
            return [f"{error.filename} can't be read"]
        return now.changes_from(instance.fingerprint.values)
