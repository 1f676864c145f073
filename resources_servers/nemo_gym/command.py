"""The command line and the environment of NeMo Gym's process, with or without a sandbox around it."""

import os
from pathlib import Path

from ng_core.config.nemo_gym.package import Package
from resources_servers.nemo_gym.config import NemoGymConfig
from resources_servers.sandbox.host_view import FROM_THE_HOST, hiding_arguments, system_arguments

_SERVE = Path(__file__).parent / "standalone" / "serve.py"
_SCRATCH_BYTES = 2**30
_NO_TELEMETRY = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "WANDB_MODE": "disabled",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}
# Our packages have the names of NeMo Gym's, a server that starts Ray must not join our cluster, and the token is ours.
_WITHHELD = ("PYTHONPATH", "PYTHONHOME", "VIRTUAL_ENV", "RAY_ADDRESS", "NG_MESH_TOKEN")


def command_for(config: NemoGymConfig) -> list[str]:
    package = config.package
    sandbox = _sandbox(package, config.program.parent) if config.is_sandboxed else []
    # The last argument is only for `ps`.
    return [*sandbox, str(package.python), "-P", "-u", str(_SERVE), config.nemo_gym_server]


def environment_for(config: NemoGymConfig) -> dict[str, str]:
    if config.is_sandboxed:
        inherited = {"PATH": os.environ.get("PATH", os.defpath), "HOME": "/tmp", "LANG": "C.UTF-8"}
    else:
        inherited = {name: value for name, value in os.environ.items() if name not in _WITHHELD}
    offline = {} if config.trusted else {"HF_HUB_OFFLINE": "1"}
    path = os.pathsep.join([str(config.package.python.parent), inherited.get("PATH", os.defpath)])
    # Ray's workers import the server's modules too.
    return _NO_TELEMETRY | inherited | offline | {"PATH": path, "PYTHONPATH": str(config.program.parent)}


def _sandbox(package: Package, folder: Path) -> list[str]:
    """It shows the system's programs and NeMo Gym's, read-only, and has no network but the socket that it inherits."""
    arguments = ["bwrap", "--unshare-all", "--unshare-user", "--disable-userns", "--cap-drop", "ALL"]
    arguments += ["--die-with-parent", "--hostname", "localhost", *system_arguments(), *hiding_arguments(())]
    arguments += ["--ro-bind-try", "/etc/hosts", "/etc/hosts", "--proc", "/proc", "--dev", "/dev"]
    for scratch in ("/tmp", "/dev/shm"):
        arguments += ["--size", str(_SCRATCH_BYTES), "--tmpfs", scratch]
    for path in _files_of(package):
        arguments += ["--ro-bind", str(path), str(path)]
    # A checkout of NeMo Gym is where its users keep their keys.
    if (keys := package.root / "env.yaml").is_file():
        arguments += ["--ro-bind", os.devnull, str(keys)]
    return [*arguments, "--remount-ro", "/dev", "--remount-ro", "/", "--chdir", str(folder)]


def _files_of(package: Package) -> list[Path]:
    """Each by every name under which Python looks for it, and none that the system's folders show already."""
    folders = {*package.prefixes, *(prefix.resolve() for prefix in package.prefixes), package.root}
    folders -= {Path("/"), *map(Path, FROM_THE_HOST)}
    # A virtual environment reaches its Python through a link, which may lead anywhere.
    linked = package.python.parent / os.readlink(package.python) if package.python.is_symlink() else package.python
    is_shown = any(map(linked.is_relative_to, [*folders, *FROM_THE_HOST]))
    return [*sorted(folders), _SERVE, *([] if is_shown else [linked])]
