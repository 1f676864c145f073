"""`ng_run +reload=true`: a launcher that starts a server again when its Python file is saved."""

import asyncio
import contextlib
import logging
import traceback
from collections.abc import Awaitable, Callable
from importlib.util import cache_from_source
from pathlib import Path

from ng_core.client.directory import ServerInstance
from ng_core.config.fingerprint import server_fingerprint
from ng_core.config.kinds import FOLDERS
from ng_core.config.paths import PACKAGE_ROOT
from ng_core.config.servers import ServerSpec
from ng_core.fingerprint import Fingerprint
from ng_core.protocol.errors import RunError, UsageError
from rollmesh.launch.local import Launcher
from rollmesh.launch.process import Process
from rollmesh.launch.replica import Replica

logger = logging.getLogger(__name__)
_POLL_SECONDS = 0.2

# When a file was saved, and its text. The same text saved again counts, because what it imports may have changed.
Save = tuple[int, bytes]


class ReloadedReplica(Replica):
    """Each version of its code is supervised afresh, so a reload is no crash."""

    # The fingerprint of each version that has been saved.
    saves: asyncio.Queue[Fingerprint]

    async def supervise(self) -> None:
        reloading = False
        while True:
            version = asyncio.create_task(self._supervise_one(reloading))
            saved = asyncio.create_task(self.saves.get())
            try:
                await asyncio.wait([version, saved], return_when=asyncio.FIRST_COMPLETED)
                if version.done():
                    version.result()
                fingerprint = await saved
            finally:
                saved.cancel()
                version.cancel()
                await asyncio.wait([version])
            self.instance.status = "restarting"
            self.instance.pid = None
            self.instance.fingerprint = fingerprint
            self.was_ready.clear()
            self._last_lines.clear()
            reloading = True

    async def _supervise_one(self, reloading: bool) -> None:
        async def announce() -> None:
            await self.was_ready.wait()
            logger.info("Reloaded %s", self.name)

        announcing = asyncio.create_task(announce() if reloading else asyncio.sleep(0))
        try:
            await super().supervise()
        except (UsageError, RunError) as error:
            if not (reloading or self.was_ready.is_set()):
                raise
            self.instance.status = "restarting"
            self.instance.pid = None
            logger.warning("%s\n%s waits for the next save.", error, self.name)
        finally:
            announcing.cancel()


class ReloadingLauncher(Launcher):
    replica_type = ReloadedReplica

    async def __aenter__(self) -> "ReloadingLauncher":
        self._saves: dict[str, list[asyncio.Queue[Fingerprint]]] = {}
        servers = self._config.servers
        # A trainer's code is part of its run.
        own = {key: _code_of(spec) for key, spec in servers.items() if spec.kind != "trainer_server"}
        # An agent remembers its environments' tools.
        self._files = {
            key: files.union(
                *(own[name] for name in servers[key].references if servers[name].kind == "resources_servers")
            )
            for key, files in own.items()
        }
        saves = {file: _read(file) for files in own.values() for file in files}
        await super().__aenter__()
        self._helpers.append(asyncio.create_task(self._watch(saves)))
        return self

    def _replica(self, instance: ServerInstance, start: Callable[[], Awaitable[Process]]) -> Replica:
        replica = super()._replica(instance, start)
        assert isinstance(replica, ReloadedReplica)
        replica.saves = asyncio.Queue()
        self._saves.setdefault(instance.process_name, []).append(replica.saves)
        return replica

    async def _watch(self, handled: dict[Path, Save | None]) -> None:
        seen = dict(handled)
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            before = seen
            seen = {file: _read(file) for file in seen}
            # An editor may remove the file first, or write it in parts.
            for file, save in seen.items():
                if save and save == before[file] and save != handled[file]:
                    handled[file] = save
                    self._reload(file, save[1])

    def _reload(self, file: Path, text: bytes) -> None:
        keys = [key for key in self._saves if file in self._files.get(key, ())]
        try:
            # Another interpreter may know another syntax.
            if not any(self._config.servers[key].valid.python for key in keys):
                compile(text, file, "exec")
            fingerprints = {key: server_fingerprint(self._config.servers[key], self._config) for key in keys}
        except (SyntaxError, ValueError, RecursionError, MemoryError, OSError) as error:
            shown = "".join(traceback.format_exception_only(error))
            logger.warning("%s%s is not reloaded, and waits for the next save.", shown, file.name)
            return
        # Python takes its bytecode for current after an edit that keeps the size and the second.
        with contextlib.suppress(OSError):
            Path(cache_from_source(file)).unlink()
        logger.info("%s was saved; reloading %s", file.name, ", ".join(keys))
        for key in keys:
            for saves in self._saves[key]:
                saves.put_nowait(fingerprints[key])


def _code_of(spec: ServerSpec) -> set[Path]:
    """Its entrypoint or built-in `app.py`, and the files of its fields of the form `file.py:name`."""
    if spec.source is None:
        return set()
    main = spec.source.file or PACKAGE_ROOT / FOLDERS[spec.kind] / spec.source.name / "app.py"
    named = (path.rpartition(":")[0] or path for path in spec.found_paths.values())
    return {Path(main), *(Path(path) for path in named if path.endswith(".py"))}


def _read(file: Path) -> Save | None:
    try:
        return file.stat().st_mtime_ns, file.read_bytes()
    except OSError:
        return None
