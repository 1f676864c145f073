"""All that the server needs of a provider's sandbox."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Protocol

from resources_servers.hosting.sandbox_wire import Spec
from resources_servers.sandbox.handover.order import HandoverReport


@dataclass(frozen=True)
class Pipes:
    """To a process's input, and from its output and errors. `read` gives no bytes at the end."""

    read: Callable[[], Awaitable[bytes]]
    write: Callable[[bytes], object]
    close: Callable[[], object]


class Box(Protocol):
    # With the limits that it really has.
    spec: Spec

    async def start(self) -> None: ...

    async def spawn(self, argv: list[str], user: str | None, workdir: str | None) -> Pipes: ...

    async def spawn_beside(self, argv: list[str]) -> Pipes:
        """Start a program of ours that shares only the sandbox's network. It must end when its input does."""

    async def upload(self, path: str, archive: bytes) -> None: ...

    async def download(self, path: str, max_bytes: int) -> bytes | None:
        """A tar archive of the path. None if there is no such thing, or it is larger."""

    async def set_network(self, enabled: bool) -> None: ...

    async def over_limit(self) -> str | None:
        """For a limit that the kernel does not keep. It is asked every second."""

    async def require_present(self) -> None:
        """Raise `state_lost` if something outside has ended the sandbox."""

    async def remove(self) -> None:
        """Also after a start that failed."""


class Examiner(Box, Protocol):
    """A sandbox for tests. Its start gives it the files of an agent's sandbox."""

    report: HandoverReport
