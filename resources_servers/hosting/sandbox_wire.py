"""What a sandbox server and its clients say to each other. Files travel as tar archives."""

import gzip
import io
import math
import tarfile
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

from ng_core.config.schema import Count, Positive
from ng_core.jsontext import Json
from ng_core.protocol.error_types import ErrorType
from ng_core.protocol.errors import MeshError

Text = Annotated[str, Field(pattern=r"^[^\x00]*$")]
Absolute = Annotated[str, Field(pattern=r"^/[^\x00]*$")]
Digest = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]
# The kinds of change that could steer a task's tests, so that they don't get them unless the task needs that.
Kind = Literal["programs", "python", "pytest", "shell", "installers", "links", "folders"]
# What a sandbox has in this folder is never handed to its tests.
OWN_FOLDER = "/rollmesh"
HARNESSES = f"{OWN_FOLDER}/harnesses"
# A Compose file's mount of this path is left out. It stands for the log folders that other harnesses mount.
NOT_MOUNTED = "/rollmesh/not-mounted"
# The same files give the same archive, and so the same image.
_FILE_TIME = 1_700_000_000


class Message(BaseModel):
    model_config = ConfigDict(extra="forbid", defer_build=True)


class Spec(Message):
    """Without `image`, `compose` or `compose_file`, it is the server's default sandbox."""

    name: str = "sandbox"
    image: str | None = None
    # A Compose file whose variables are filled in.
    compose: Json | None = None
    # One among the files of `context`, which is laid over `compose`, and all the variables that it gets.
    compose_file: Text | None = None
    compose_variables: dict[Annotated[str, Field(pattern=r"^[^\x00=]+$")], Text] = Field(default_factory=dict)
    # Shells open in the service with this `container_name`, or else this name.
    main: str = "main"
    context: Digest | None = None
    environment: dict[Text, Text] = Field(default_factory=dict)
    workdir: Absolute | None = None
    cpus: Positive | None = None
    # Without a limit, this many CPUs are kept free for a command that asks for admission.
    reserved_cpus: Positive | Literal["all"] = 1
    memory_mb: Count | None = None
    disk_mb: Count | None = None
    network: bool = False
    network_build: bool = False
    # Whether the services beside the main one have the network if the build has.
    network_services: bool = True
    build_timeout: Positive | None = None
    # Whether its start waits for a health check of the main service too, as `compose up --wait` does.
    wait_until_healthy: bool = False
    # Whether `/examine` will be asked of it.
    examined: bool = False
    # A sandbox whose slot it shares, because that one's holder waits for it. A slot of its own might never come.
    beside: str | None = None
    # Folders of the client's machine that it must not see, in case that is the server's too.
    hidden: list[Absolute] = Field(default_factory=list)

    @property
    def has_compose(self) -> bool:
        return bool(self.compose or self.compose_file)

    @property
    def admitted_cpus(self) -> float:
        return self.cpus or (math.inf if self.reserved_cpus == "all" else self.reserved_cpus)


class Handle(Message):
    id: str


class Created(Handle):
    # Seconds for which it lasts without a call.
    lease: float


class StoredContext(Message):
    context: Digest


class Downloaded(Message):
    # In Base64. None if the path is no plain file, or the file is too large.
    content: str | None


class Command(Handle):
    """A shell is opened by its first command, with that one's `user` and `bashrc`."""

    command: str
    shell: str = "main"
    user: str | None = None
    bashrc: bool = False
    timeout: Positive = 30
    max_output_bytes: Annotated[int, Field(ge=2, le=2**25)] = 10_000
    # `shared` waits until its sandbox's CPUs are free of other such commands. `alone` waits until all are, and gets
    # as much more time as the machine's remaining load makes necessary.
    admission: Literal["shared", "alone"] | None = None


class Outcome(Message):
    output: str
    # None after a time-out.
    exit_code: int | None
    # The next command starts a new shell.
    shell_ended: bool = False
    # It ran out of time while the machine had no CPU to spare.
    crowded: bool = False


class Examination(Handle):
    """Asks for a second sandbox, for tests. The last five fields say where the tests' own tools come from."""

    network: bool = False
    user: str | None = None
    trusted: list[Kind] = Field(default_factory=list)
    # Otherwise the tests get a copy even of the folders that a service may be using.
    share_folders: bool = True
    made_by_tests: list[Text] = Field(default_factory=list)
    tool_folders: list[Text] = Field(default_factory=list)
    loads_from_workdir: bool = False
    pytest_elsewhere: bool = False
    test_folder_names: list[Text] = Field(default_factory=list)


class Examined(Handle):
    # Whether a service is up in the agent's sandbox.
    live: bool
    # The first few paths of each kind of change that the tests did not get.
    withheld: dict[Kind, list[str]]
    # What both sandboxes have, so that a service can still change it.
    shared: list[str]


class EndShell(Handle):
    shell: str = "main"
    keep_processes: bool = True


class Interruption(Handle):
    shell: str = "main"


class OpenedRelay(Message):
    # On the sandbox's 127.0.0.1.
    port: int


class RelayedCall(Message):
    """A request that was sent to a sandbox's relay, or the news that its sender has hung up."""

    number: int
    event: Literal["request", "too_large", "hung_up"]
    method: str = ""
    target: str = ""
    # In Base64.
    body: str = ""


class ReplyPiece(Handle):
    """A part of the reply to a relayed call. The status and the headers of its first part count."""

    number: int
    status: int
    headers: dict[str, str]
    # In Base64.
    body: str
    last: bool


class Place(Handle):
    path: Absolute
    max_bytes: Annotated[int, Field(ge=1, le=2**25)] = 2**24


class Network(Handle):
    enabled: bool


def broken(message: str) -> MeshError:
    return MeshError(ErrorType.SANDBOX_BROKEN, message)


def archive(files: Mapping[str, bytes | Path], level: int = 1) -> bytes:
    """A path may be a folder. Links stay links. `level` is gzip's."""

    def plain(member: tarfile.TarInfo) -> tarfile.TarInfo | None:
        member.uid = 0
        member.gid = 0
        member.uname = ""
        member.gname = ""
        member.mtime = _FILE_TIME
        return None if member.name.endswith("__pycache__") else member

    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as tar:
        for name, content in files.items():
            if isinstance(content, Path):
                tar.add(content, name, filter=plain)
            else:
                member = tarfile.TarInfo(name)
                member.size = len(content)
                member.mode = 0o755
                member.mtime = _FILE_TIME
                tar.addfile(member, io.BytesIO(content))
    return gzip.compress(buffer.getvalue(), level, mtime=0)


def entries_of(folder: Path) -> dict[str, bytes | Path]:
    return {path.name: path for path in sorted(folder.iterdir())} if folder.is_dir() else {}
