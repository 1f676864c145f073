"""An agent's sandbox and its tests', side by side in an outer one that holds their files and their localhost."""

import asyncio
import contextlib
import secrets
from pathlib import Path

from ng_core.protocol.error_types import ErrorType
from ng_core.protocol.errors import MeshError
from resources_servers.hosting.sandbox_wire import Examination, Spec, broken
from resources_servers.sandbox import handing_over
from resources_servers.sandbox.box import Examiner, Pipes
from resources_servers.sandbox.bubblewrap import BubblewrapBox, common_arguments, variables_of, workdir_of
from resources_servers.sandbox.handover.order import HandoverReport
from resources_servers.sandbox.host_view import FROM_THE_HOST
from resources_servers.sandbox.piped_box import FIRST_PROCESS, PIPES, READY, PipedBox
from resources_servers.sandbox.shell import PATIENCE

_AGENT_ROOT = "/.agent"
_TEST_ROOTS = "/.tests"
_OWN_PROCESSES = ["--unshare-pid", "--as-pid-1", "--proc", "/proc"]


class _InnerBox(PipedBox):
    def __init__(self, spec: Spec, outer: BubblewrapBox) -> None:
        super().__init__()
        self.spec = spec
        self._outer = outer
        self._first: Pipes | None = None
        self._ended: asyncio.Future[bytes] | None = None

    def tell_first_process(self, line: bytes) -> None:
        assert self._first
        self._first.write(line)

    async def require_present(self) -> None:
        await self._outer.require_present()
        if self._ended and self._ended.done():
            raise broken("the sandbox has ended")

    async def _launch(self, root: str, mounts: list[str], prefix: list[str]) -> str | None:
        """Why it did not start, if so. It sees only its own pipes."""
        self.folder = self._outer.folder / secrets.token_hex(8)
        self.folder.mkdir()
        self.folder.chmod(0o755)
        argv = ["bwrap", "--unshare-ipc", "--disable-userns", "--bind", root, "/", *mounts]
        argv += [*common_arguments(self.spec, f"{PIPES}/{self.folder.name}"), *prefix, "bash", "-c", FIRST_PROCESS]
        self._first = await self._outer.spawn(argv, None, None)
        output = b"it does not answer"
        with contextlib.suppress(TimeoutError):
            output = await asyncio.wait_for(self._first.read(), PATIENCE)
        if output != READY:
            return output.decode(errors="replace").strip()
        # bubblewrap keeps this pipe open for as long as the first process runs.
        self._ended = asyncio.ensure_future(self._first.read())
        return None

    def _hang_up(self) -> None:
        if self._first:
            self._first.close()


class AgentBox(_InnerBox):
    def __init__(self, spec: Spec, max_processes: int, read_only: dict[str, Path]) -> None:
        """`read_only` has folders of the host, by the paths at which the agent sees them."""
        # The task's variables must not reach our own commands.
        plain = spec.model_copy(update={"environment": {}, "workdir": None})
        mounts = tuple(word for path, folder in read_only.items() for word in ("--ro-bind", str(folder), path))
        super().__init__(spec, BubblewrapBox(plain, max_processes, (_AGENT_ROOT, _TEST_ROOTS), mounts))
        self._mounts = [word for path in read_only for word in ("--ro-bind", path, path)]

    async def start(self) -> None:
        await self._outer.start()
        if reason := await self._launch(_AGENT_ROOT, [*_OWN_PROCESSES, *self._mounts], ["nice"]):
            raise MeshError(
                ErrorType.SANDBOX_FAILED, f"bubblewrap did not start inside bubblewrap: {reason}", retryable=False
            )

    async def spawn_beside(self, argv: list[str]) -> Pipes:
        return await self._outer.spawn(argv, None, None)

    def examiner(self, examination: Examination, live: bool) -> Examiner:
        return _TestsBox(self.spec, self._outer, examination, live)

    async def over_limit(self) -> str | None:
        return await self._outer.over_limit()

    async def remove(self) -> None:
        self._hang_up()
        await self._outer.remove()


class _TestsBox(_InnerBox):
    report: HandoverReport

    def __init__(self, spec: Spec, outer: BubblewrapBox, examination: Examination, live: bool) -> None:
        super().__init__(spec, outer)
        self._examination = examination
        self._live = live
        self._root = f"{_TEST_ROOTS}/{secrets.token_hex(8)}"

    async def start(self) -> None:
        await self._outer.talk(f'mkdir -p "$0"{PIPES} "$0"/etc/alternatives', self._root)
        self.report = await self._take_over()
        mounts = [word for path in self.report.shared for word in ("--bind", _AGENT_ROOT + path, path)]
        # From the outer sandbox's place the tests see the services' processes, which can't see theirs.
        mounts += ["--bind", "/proc", "/proc"] if self._live else _OWN_PROCESSES
        if reason := await self._launch(self._root, mounts, []):
            raise broken(f"the tests' sandbox did not start: {reason}")

    async def over_limit(self) -> str | None:
        """The agent's sandbox counts these processes too."""
        return None

    async def remove(self) -> None:
        self._hang_up()
        with contextlib.suppress(MeshError, OSError):  # The outer sandbox has gone, and these files with it.
            await self._outer.talk('chmod -R u+rwx "$0"; rm -rf "$0"', self._root)

    async def _take_over(self) -> HandoverReport:
        order = handing_over.order_for(
            self._examination,
            self.spec,
            self._live,
            workdir=workdir_of(self.spec),
            variables=variables_of(self.spec),
            as_root=False,
            provided=[*FROM_THE_HOST, PIPES],
            agent_root=_AGENT_ROOT,
            tests_root=self._root,
        )
        with contextlib.closing(await self._outer.spawn(handing_over.command(), None, None)) as pipes:
            return await handing_over.ask(pipes, order, "python3 in this machine's /usr")
