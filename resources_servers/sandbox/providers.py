"""The providers that work on this machine, and which of them makes a sandbox."""

import asyncio
import contextlib
import hashlib
import io
import logging
import tarfile
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

from ng_core.fingerprint import DIGEST
from ng_core.protocol.error_types import ErrorType
from ng_core.protocol.errors import MeshError, bad_request, missing_extra
from resources_servers.hosting.sandbox_wire import HARNESSES, Examination, Spec
from resources_servers.sandbox.box import Box, Examiner
from resources_servers.sandbox.bubblewrap import BubblewrapBox
from resources_servers.sandbox.bubblewrap_pair import AgentBox
from resources_servers.sandbox.config import SandboxConfig
from resources_servers.sandbox.images import inside

if TYPE_CHECKING:
    from resources_servers.sandbox.docker_provider import DockerProvider

logger = logging.getLogger(__name__)
_IMAGE = "the image "


class Providers:
    def __init__(self, config: SandboxConfig, state_dir: Path) -> None:
        self._config = config
        self._state_dir = state_dir
        self._docker: DockerProvider | None = None
        # Why a provider can't be used.
        self._missing = dict.fromkeys(("docker", "bubblewrap"), f"provider is {config.provider}")

    async def find(self) -> None:
        for name, attempt in (("docker", self._try_docker), ("bubblewrap", self._try_bubblewrap)):
            try:
                if self._config.provider in ("auto", name):
                    await attempt()
                    del self._missing[name]
            except ImportError:
                self._missing[name] = missing_extra("docker", "it")
            except Exception as error:
                self._missing[name] = str(error)
        if len(self._missing) == 2:
            logger.warning("%s", self._none_for("docker", "bubblewrap").message)

    async def prepare(self, spec: Spec) -> Box:
        config = self._config
        limits = {name: getattr(spec, name) or getattr(config, name) for name in ("memory_mb", "disk_mb")}
        spec = spec.model_copy(update=limits)
        harnesses = self._harnesses() if spec.examined else {}
        needs_docker = spec.image or spec.has_compose or spec.network
        if not (needs_docker or "bubblewrap" in self._missing):
            spec.cpus = spec.cpus or config.cpus
            if spec.examined:
                return AgentBox(spec, config.max_processes, harnesses)
            return BubblewrapBox(spec, config.max_processes)
        if self._docker is None:
            raise self._none_for("docker") if needs_docker else self._none_for("docker", "bubblewrap")
        context = self._state_dir.resolve() / (spec.context or "no-files")
        if spec.context and not context.exists():
            raise MeshError(ErrorType.UNKNOWN_CONTEXT, "send its files to /contexts first")
        return await self._docker.prepare(spec, context, harnesses)

    async def image_digests(self, stored: list[str]) -> dict[str, str]:
        """What each image's name stands for now: of those that have been used, and those that a run has stored."""
        if self._docker is None:
            return {}
        names = {name.removeprefix(_IMAGE).removesuffix(DIGEST) for name in stored if name.startswith(_IMAGE)}
        engine = self._docker.engine
        ids = await engine.call(engine.image_ids, names | engine.images.used)
        return {f"{_IMAGE}{name}{DIGEST}": id for name, id in ids.items()}

    def examiner(self, agent: Box, examination: Examination, live: bool) -> Examiner:
        if isinstance(agent, AgentBox):
            return agent.examiner(examination, live)
        from resources_servers.sandbox.docker_box import DockerBox
        from resources_servers.sandbox.docker_examiner import DockerExaminer

        assert isinstance(agent, DockerBox)
        return DockerExaminer(agent, examination, live)

    def store_context(self, archive: bytes) -> str:
        self._state_dir.mkdir(parents=True, exist_ok=True)
        digest = hashlib.sha256(archive).hexdigest()
        with tempfile.TemporaryDirectory(dir=self._state_dir) as draft:
            try:
                files = Path(draft, "files")
                files.mkdir()
                _unpack(archive, files)
            except (tarfile.TarError, EOFError, KeyError) as error:
                raise bad_request(f"the files can't be unpacked: {error}") from None
            with contextlib.suppress(OSError):  # Another rollout has sent them meanwhile.
                files.rename(self._state_dir / digest)
        return digest

    def _harnesses(self) -> dict[str, Path]:
        """The folders, by their paths in a sandbox."""
        for name, folder in self._config.harnesses.items():
            if not folder.is_dir():
                message = f"harnesses.{name}: there is no folder {folder}; install the harness there first"
                raise MeshError(ErrorType.BAD_CONFIG, message)
        return {f"{HARNESSES}/{name}": folder.resolve() for name, folder in self._config.harnesses.items()}

    async def _try_docker(self) -> None:
        from resources_servers.sandbox.docker_engine import DockerEngine
        from resources_servers.sandbox.docker_provider import DockerProvider

        self._docker = DockerProvider(await asyncio.to_thread(DockerEngine, self._config, self._state_dir))

    async def _try_bubblewrap(self) -> None:
        box = AgentBox(Spec(memory_mb=64, disk_mb=1), self._config.max_processes, {})
        try:
            await box.start()
        finally:
            await box.remove()

    def _none_for(self, *names: str) -> MeshError:
        reasons = "; ".join(f"{name}: {self._missing[name]}" for name in names)
        fix = f"Install {' or '.join(names)}, or use a dev node. Model code never runs outside a sandbox"
        return MeshError(ErrorType.NO_SANDBOX, f"there is no sandbox provider for this ({reasons}). {fix}")


def _unpack(archive: bytes, folder: Path) -> None:
    """Nothing is written outside the folder, through a link either. Debian 12's tarfile has no filter for that."""
    with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
        for member in tar:
            path = inside(folder, member.name)
            path.parent.mkdir(parents=True, exist_ok=True)
            if member.issym():
                path.symlink_to(member.linkname)
            elif member.isdir():
                path.mkdir(exist_ok=True)
            elif content := tar.extractfile(member):
                path.write_bytes(content.read())
                path.chmod(member.mode & 0o777 | 0o400)
