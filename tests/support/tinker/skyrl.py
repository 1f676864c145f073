"""SkyRL's real Tinker server, with its JAX back end on the CPU."""

import contextlib
import json
import os
import signal
import subprocess
import tarfile

from tests.support.catalogues import UV, interpreter_with, python_312
from tests.support.project import free_port, request, wait_for
from tests.support.tinker import offline

# With fixed sizes of batches, it compiles each kind of call once.
_SETTINGS = {"max_lora_adapters": 32, "max_lora_rank": 8, "train_micro_batch_size": 1, "sample_max_num_sequences": 48}


class SkyRL:
    dialect = "skyrl_jax"

    def __init__(self, url, model, checkpoints):
        self.url = url
        self.model = str(model)
        self._checkpoints = checkpoints

    def kept(self):
        """The names of the weights that it has stored."""
        return {path.name.removesuffix(".tar.gz") for path in self._checkpoints.rglob("*.tar.gz")}

    def adapter(self, path):
        import safetensors.torch

        [file] = self._checkpoints.glob(f"*/sampler_weights/{path.rpartition('/')[2]}.tar.gz")
        with tarfile.open(file) as archive:
            [member] = [member for member in archive if member.name.endswith(".safetensors")]
            return safetensors.torch.load(archive.extractfile(member).read())


@contextlib.contextmanager
def running_skyrl(model, folder):
    home = interpreter_with("skyrl", base=python_312, with_rollmesh=False).parents[1]
    # It starts its engine with the `uv run` that it finds in its parent's command line.
    env = os.environ | {"VIRTUAL_ENV": str(home), "PATH": f"{home / 'bin'}:{UV[0].parent}:{os.environ['PATH']}"}
    env |= {"HF_HUB_OFFLINE": "1", "UV_OFFLINE": "1", "JAX_PLATFORMS": "cpu", "OMP_NUM_THREADS": "1"}
    env |= {"JAX_COMPILATION_CACHE_DIR": str(home / "compiled")}
    log = folder / "skyrl.log"
    with offline(), log.open("wb") as output:
        port = free_port()
        command = ["uv", "run", "--no-project", "-m", "skyrl.tinker.api", "--host", "127.0.0.1", "--port", str(port)]
        command += ["--backend", "jax", "--base-model", model, "--backend-config", json.dumps(_SETTINGS)]
        command += ["--database-url", f"sqlite:///{folder}/tinker.db", "--checkpoints-base", folder / "checkpoints"]
        process = subprocess.Popen(command, cwd=folder, env=env, stdout=output, stderr=output, start_new_session=True)
    try:
        url = f"http://127.0.0.1:{port}"
        with offline():
            wait_for(lambda: process.poll() is not None or _answers(url), 600)
        assert process.poll() is None, log.read_text()
        yield SkyRL(url, model, folder / "checkpoints")
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def _answers(url):
    with contextlib.suppress(ConnectionError):
        return request(f"{url}/api/v1/healthz").status == 200
