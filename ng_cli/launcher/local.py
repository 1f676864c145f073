"""The local launcher: a socket and a supervised process for each replica of the chosen servers."""

import asyncio
import secrets
import shutil
from collections.abc import Collection, Coroutine
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self, TypeVar

from ng_cli.console import Terminal, label
from ng_cli.launcher.layout import bind, host_of, is_exposed, needs_token
from ng_cli.launcher.orders import Orders
from ng_cli.launcher.replica import Replica
from ng_cli.tuning import raise_open_file_limit
from ng_core.addresses import Directory, ServerInstance, directory, http_url, mesh_token, reached_from, with_host
from ng_core.config.load import MeshConfig
from ng_core.errors import UsageError
from ng_core.jsontext import Json
from ng_core.scrubbing import Scrubber

Result = TypeVar("Result")


class Launcher:
    """Entering starts the servers named by `keys`, and leaving stops them. It keeps `instances` up to date."""

    def __init__(
        self,
        config: MeshConfig,
        instances: list[ServerInstance],
        keys: Collection[str],
        terminal: Terminal,
        log_dir: Path,
        *,
        free_ports: bool = False,
        head_url: str | None = None,
    ) -> None:
        self.instances = instances
        self.own = [instance for instance in instances if instance.process_name in keys and not instance.external]
        self._config, self._terminal, self._log_dir = config, terminal, log_dir
        self._free_ports, self._head_url = free_ports, head_url
        if missing := [problem for key in keys for problem in config.servers[key].missing_extras]:
            raise UsageError("\n".join(missing))
        self.token = mesh_token(config.settings, create=needs_token(config))
        terminal.scrub = Scrubber({*config.scrub.secrets, self.token or ""})
        self.state_dir = log_dir.resolve() / f".state_{secrets.token_hex(6)}"
        self._local_urls: dict[str, str] = {}
        self._sockets = ExitStack()
        self._replicas: list[Replica] = []
        self._tasks: list[asyncio.Task[None]] = []

    async def __aenter__(self) -> Self:
        raise_open_file_limit()
        try:
            self._log_dir.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UsageError(f"can't make the log folder {self._log_dir}: {error.strerror}") from None
        with ExitStack() as sockets:
            descriptors = [self._bind(instance, sockets) for instance in self.own]
            self._sockets = sockets.pop_all()
        self._replicas = [self._replica(*pair) for pair in zip(self.own, descriptors, strict=True)]
        self._tasks = [asyncio.create_task(replica.supervise()) for replica in self._replicas]
        # Let the processes start before the caller blocks the loop with imports of its own.
        await asyncio.sleep(0.01)
        return self

    async def __aexit__(self, *_: object) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        self._sockets.close()
        shutil.rmtree(self.state_dir, ignore_errors=True)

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
        for replica in self._replicas:
            await self.during(replica.was_ready.wait())

    def directory(self, *callers: str) -> Directory:
        """The servers as this machine reaches them, with the tokens of those that `callers` refer to."""
        servers = self._config.servers
        urls = ((instance, self._local_urls.get(label(instance), instance.url)) for instance in self.instances)
        tokens = {key: servers[key].valid.token for caller in callers for key in reached_from(caller, self.instances)}
        # Only a trainer compares fingerprints.
        blank: Json = {} if any(servers[key].kind == "trainer_server" for key in callers) else {"fingerprint": {}}
        return directory(
            self._config.settings,
            instances=[
                i.model_copy(update={"url": url and with_host(url, None), "public_url": i.url, **blank})
                for i, url in urls
            ],
            head_url=self._head_url,
            token=self.token,
            external_tokens={key: token.get_secret_value() for key, token in tokens.items() if token},
        )

    def _bind(self, instance: ServerInstance, sockets: ExitStack) -> int:
        server = self._config.servers[instance.process_name].valid
        host = host_of(server, self._config.settings)
        # A public URL leads to the configured port, so that one stays.
        fixed = server.port and (server.public_url or not self._free_ports)
        port = server.port + instance.replica if server.port and fixed else 0
        sock = sockets.enter_context(bind(host, port, instance.process_name))
        url = self._local_urls[label(instance)] = http_url(host, sock.getsockname()[1])
        instance.url = instance.url if server.public_url else url
        return sock.fileno()

    def _replica(self, instance: ServerInstance, socket_fd: int) -> Replica:
        spec, settings = self._config.servers[instance.process_name], self._config.settings
        assert spec.source
        fields = spec.launch_fields()
        orders = Orders(
            key=spec.key,
            source=spec.source,
            fields=fields,
            socket_fd=socket_fd,
            required_token=self.token if is_exposed(host_of(spec.valid, settings), spec.valid.public_url) else None,
            directory=self.directory(spec.key),
            secrets=list(self._terminal.scrub.secrets),
            state_dir=str(self.state_dir / label(instance)),
            log_level=settings.log_level,
            max_nesting=settings.max_nesting,
        )
        log_file = self._log_dir / f"{label(instance)}.log"
        return Replica(instance, orders, fields.get("python"), settings, self._terminal, log_file)
