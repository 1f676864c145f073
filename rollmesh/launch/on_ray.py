"""The Ray launcher: the local launcher's processes and supervision, on the nodes that Ray chooses."""

import asyncio
import logging
import os
import re
from contextlib import AsyncExitStack
from functools import partial
from typing import Any

from ray.exceptions import RayActorError

from ng_core.client.addresses import http_url, is_loopback
from ng_core.client.directory import HEAD, RAY_DETECTION_SECONDS, Directory, ServerInstance
from ng_core.protocol.errors import UsageError
from ng_core.server.base import Context
from ng_core.server.guard import Access
from ng_core.server.listen import listening
from rollmesh.launch.head import Head
from rollmesh.launch.layout import bind, label
from rollmesh.launch.local import Launcher
from rollmesh.launch.process import Process
from rollmesh.launch.ray_actor import Setting
from rollmesh.launch.ray_cluster import Host, RayProcess, answer, connection, live_nodes
from rollmesh.launch.ray_nodes import needs_of
from rollmesh.launch.replica import Replica

logger = logging.getLogger(__name__)
# Variables of the launcher that a server gets, unless its node sets them.
_PASSED_ON = re.compile(r"(HF|WANDB|SWANLAB|NCCL|GLOO)_.*|OMP_NUM_THREADS|(?i:(https?|no)_proxy)")
_EVERYWHERE = ("0.0.0.0", "::")


class RayLauncher(Launcher):
    always_exposed = True

    def directory(self, *callers: str) -> Directory:
        patience = self._config.settings.unreachable_timeout + RAY_DETECTION_SECONDS
        return super().directory(*callers).model_copy(update={"unreachable_timeout": patience})

    def _trusts_other_users(self) -> bool:
        """Servers run as whoever started Ray, who is handed the token anyway."""
        return True

    async def _prepare(self, held: AsyncExitStack) -> None:
        placement = self._config.placement
        settings = self._config.settings
        self._here = held.enter_context(connection())
        has_gpus = any(node.get("GPU") for node in live_nodes())
        is_uncounted = placement and not placement.cluster.has_gpus and settings.cluster.n_gpus_per_node is None
        if has_gpus and is_uncounted:
            raise UsageError("this machine has no GPU, but Ray's nodes have; set cluster.n_gpus_per_node")
        if has_gpus and not placement:
            logger.warning("no server sees the cluster's GPUs until cluster.component_placement hands them out")
        further = [node for instance in self.own for node in self._further_nodes_of(instance)]
        self.own += further
        self.instances += further
        await self._serve_addresses(self._here, held)

        # These stay reserved while `auto` moves servers among them.
        self._planned: dict[int, Host] = {}
        if placement and (slots := [slot for instance in self.own for slot in self._slots_of(instance)]):
            self._planned = Host.reserved(await needs_of(placement.cluster, slots, settings.startup_timeout))
        self._hosts: dict[str, Host] = {}
        held.push_async_callback(self._clear)

    async def _give_addresses(self, instances: list[ServerInstance]) -> list[Replica]:
        for instance in instances:
            if label(instance) not in self._hosts:
                self._hosts[label(instance)] = self._choose(instance)
        # Every address is known before any server starts.
        pairs = [(instance, self._hosts[label(instance)]) for instance in instances]
        for outcome in await asyncio.gather(*(self._listen(*pair) for pair in pairs), return_exceptions=True):
            if isinstance(outcome, BaseException):
                raise outcome
        self._head.list_only(self.own)
        return [self._replica(instance, partial(self._start_on, instance, host)) for instance, host in pairs]

    async def _drop_addresses(self) -> None:
        """A replica that moves to another node loses its address too."""
        own = {label(instance): instance for instance in self.own}
        for name, host in list(self._hosts.items()):
            if name not in own or (self._slots_of(own[name]) and self._choose(own[name]) is not host):
                await self._hosts.pop(name).stop_listening(name)

    def _replicas_of(self, first: ServerInstance) -> list[ServerInstance]:
        replicas = super()._replicas_of(first)
        return replicas + self._further_nodes_of(replicas[0])

    def _further_nodes_of(self, instance: ServerInstance) -> list[ServerInstance]:
        """A trainer's are listed as its further replicas, which nothing calls."""
        if instance.server_type != "trainer_server":
            return []
        nodes = range(1, len(self._slots_of(instance)))
        if not nodes and self._config.servers[instance.process_name].valid.training_setup().nodes > 1:
            raise UsageError(f"{instance.process_name} has several nodes; name them in cluster.component_placement")
        return [instance.model_copy(update={"replica": number}) for number in nodes]

    async def _serve_addresses(self, here: str, held: AsyncExitStack) -> None:
        """A head server that every node reaches, where callers look up a server that has moved."""
        sock = held.enter_context(bind(here, 0, HEAD))
        self._head_url = http_url(here, sock.getsockname()[1])
        context = Context(
            HEAD, self._log_sink.scrub, self.directory(), self._config.settings.max_nesting, self.state_dir
        )
        self._head = Head(context, self.own, {}, alone=False)
        await held.enter_async_context(listening(self._head, sock, Access(self.token, exposed=True)))

    def _choose(self, instance: ServerInstance) -> Host:
        here = self._here
        key = instance.process_name
        host = self._config.servers[instance.process_name].valid.host
        pinned = host and not is_loopback(host) and host not in _EVERYWHERE
        if slots := self._slots_of(instance):
            if pinned:
                raise UsageError(f"{key}: Ray chooses the node of a placed server, so it can't set `host`")
            return self._planned[slots[instance.replica].node]
        if pinned:
            if not any(f"node:{host}" in node for node in live_nodes()):
                raise UsageError(f"{key}: its host, {host}, is not the address of a Ray node that offers CPUs")
            return Host.at(str(host))
        # It writes the run's folder, which this node reads.
        if instance.server_type == "trainer_server" and any(f"node:{here}" in node for node in live_nodes()):
            return Host.at(here)
        return Host("a node with a free CPU")

    async def _listen(self, instance: ServerInstance, host: Host) -> tuple[Any, str, str]:
        """The actor that holds the replica's socket, that node's address, and the address that is bound."""
        key = instance.process_name
        while True:
            actor, address = await host.actor(self._config.settings.startup_timeout)
            bound = self._host_of(instance) if self._host_of(instance) in _EVERYWHERE else address
            try:
                port = await answer(actor.listen.remote(label(instance), key, bound, self._port_of(instance)))
                # On a disk of its own, a trainer would not find its checkpoints and would start again.
                if instance.server_type == "trainer_server" and not await actor.sees.remote(str(self.state_dir)):
                    raise UsageError(f"{key}: the node at {address} must share {self._log_dir.parent} with this one")
            except RayActorError:
                host.lose(actor)
                continue
            self._note_address(instance, address, port)
            return actor, address, bound

    async def _start_on(self, instance: ServerInstance, host: Host) -> Process:
        slots = self._slots_of(instance)
        gpus = slots[instance.replica].gpus if slots else ()
        defaults = {name: value for name, value in os.environ.items() if _PASSED_ON.fullmatch(name)}
        setting = Setting(self._python_of(instance), os.getcwd(), gpus, defaults, self._variables_of(instance))
        while True:
            actor, address, bound = await self._listen(instance, host)
            # Secrets travel only as arguments of this call. Ray keeps an actor's options and logs its environment.
            orders = self._orders(instance, bound, socket_fd=-1).model_dump()
            call = actor.start.remote(label(instance), orders, setting)
            try:
                return RayProcess(host, actor, address, await answer(call))
            except RayActorError:
                host.lose(actor)

    async def _clear(self) -> None:
        hosts = set(self._hosts.values())
        await asyncio.gather(*(host.clear(str(self.state_dir)) for host in hosts))
