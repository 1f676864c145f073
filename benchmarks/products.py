"""The two products under measurement, and the peer's installation."""

import os
import shutil
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path

CACHE = Path(__file__).resolve().parent.parent / ".cache" / "bench"
PEER_VERSION = "0.7.0"
OUR_BIN = Path(sys.executable).parent
PEER_HOME = CACHE / f"nemo-gym-{PEER_VERSION}"


@dataclass(frozen=True)
class Product:
    name: str
    bin: Path
    # Commands run here, because both would read the checkout's env.yaml and the peer would import its servers.
    home: Path
    variables: dict[str, str] = field(default_factory=dict)

    def environment(self) -> dict[str, str]:
        # Without cached bytecode either product takes twice as long to start.
        unset = {"PYTHONDONTWRITEBYTECODE", "PYTHONPATH", "VIRTUAL_ENV"}
        inherited = {name: value for name, value in os.environ.items() if name not in unset}
        # At each start the peer calls uv, which is among our commands and looks for the base interpreter.
        base = (self.bin / "python").resolve().parent
        path = os.pathsep.join([str(self.bin), str(OUR_BIN), str(base), os.environ["PATH"]])
        return inherited | {"PATH": path} | self.variables


ROLLMESH = Product("Rollmesh", OUR_BIN, CACHE / "rollmesh")
PEER = Product(
    f"NeMo Gym {PEER_VERSION}",
    PEER_HOME / "venv" / "bin",
    PEER_HOME,
    {"RAY_USAGE_STATS_ENABLED": "0", "WANDB_MODE": "disabled", "HF_HUB_OFFLINE": "1", "UV_OFFLINE": "1"},
)
# As shipped, these can't have several workers, because they export no `app`. They get the lines that its others have.
_WITHOUT_WORKERS = {
    "example_single_tool_call": ("resources_servers.example_single_tool_call", "SimpleWeatherResourcesServer"),
    "example_single_tool_call_simple_agent": ("responses_api_agents.simple_agent", "SimpleAgent"),
    "policy_model": ("responses_api_models.openai_model", "SimpleModelServer"),
}
_WITH_WORKERS = """from nemo_gym.server_utils import is_nemo_gym_fastapi_entrypoint
from {module}.app import {name}

if __name__ == "__main__" or is_nemo_gym_fastapi_entrypoint(__file__):
    app = {name}.run_webserver()
"""


def install_peer(python: str | None) -> None:
    installed = PEER_HOME / "installed"
    if installed.exists() and is_python_313(PEER.bin / "python"):
        return
    if not (OUR_BIN / "uv").exists():
        sys.exit(f"Installing the peer needs uv in {OUR_BIN}.")
    interpreter = find_python_313(python)
    shutil.rmtree(PEER_HOME, ignore_errors=True)
    # The peer builds an environment for each server from this cache, and by then it has no network.
    uv = [str(OUR_BIN / "uv"), "--quiet", "--cache-dir", str(PEER_HOME / "cache" / "uv")]
    packages = [f"nemo-gym[dev]=={PEER_VERSION}", "setuptools", "setuptools-scm", "wheel"]
    print(f"Installing {PEER.name} into {PEER_HOME}", file=sys.stderr)
    subprocess.run([*uv, "venv", "--seed", "--python", interpreter, PEER.bin.parent], check=True)
    subprocess.run([*uv, "pip", "install", "--python", PEER.bin / "python", *packages], check=True)
    installed.touch()


def peer_workers(count: int) -> list[str]:
    """The overrides that give each of the peer's four servers so many workers."""
    overrides = [f"++example_single_tool_call_environment_server.environment_servers.legacy_agent.num_workers={count}"]
    for key, (module, name) in _WITHOUT_WORKERS.items():
        # The server's own environment, which its first start has built, holds a second copy of the package.
        folder = module.replace(".", "/")
        for environment in ("venv", f"{folder}/.venv"):
            copy = PEER_HOME / environment / "lib/python3.13/site-packages" / folder
            (copy / "with_workers.py").write_text(_WITH_WORKERS.format(module=module, name=name))
        overrides += [f"++{key}.{module}.num_workers={count}", f"++{key}.{module}.entrypoint=with_workers.py"]
    return overrides if count > 1 else []


def find_python_313(given: str | None) -> str:
    if given:
        return given if is_python_313(given) else sys.exit(f"--peer-python: {given} is not a working Python 3.13.")
    from_conda = CACHE / "python" / "bin" / "python"
    for candidate in (shutil.which("python3.13"), from_conda):
        if candidate and is_python_313(candidate):
            return str(candidate)
    if not shutil.which("micromamba"):
        sys.exit("The peer needs Python 3.13. Pass --peer-python, install python3.13 or micromamba, or use --no-peer.")
    create = ["micromamba", "create", "--yes", "--quiet", "--override-channels", "-c", "conda-forge"]
    subprocess.run([*create, "--prefix", CACHE / "python", "python=3.13"], check=True)
    return str(from_conda)


def is_python_313(python: str | Path) -> bool:
    if not shutil.which(python):
        return False
    return subprocess.run([python, "--version"], capture_output=True, text=True).stdout.startswith("Python 3.13.")
