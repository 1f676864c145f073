"""Engines that share a GPU with a trainer. The real ones sleep only on a GPU, so a stand-in takes their place."""

import contextlib
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from ng_core.protocol.weights import Adapter
from tests.support.backends import save_random_model
from tests.support.models import SMOL, SUPPORT, Reference
from tests.support.project import free_port, mesh, request, wait_for
from tests.support.tracing import push

pytestmark = pytest.mark.engines
ENGINES = ["sglang", "vllm"]
LORA = {"lora": {"rank": 4}}
ADAPTER = Adapter(rank=4, alpha=8)


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    """Folders with a model, other weights for it, and two adapters."""
    folder = tmp_path_factory.mktemp("weights")
    save_random_model(folder / "start", SMOL, "qwen3", {"vocab_size": 49152, "eos_token_id": 2})
    Reference(folder / "start").save_changed(folder / "whole", 1)
    for seed in (1, 2):
        Reference(folder / "start").save_adapted(folder / f"adapter{seed}", seed, ADAPTER.rank)
    return folder


class StandIn:
    def __init__(self, project, model):
        self._project, self._model = project, str(model)
        self._log = project.folder / "orders"
        self._log.touch()
        self._folder = project.folder / "bin"
        self._folder.mkdir()
        self.python = self.add_program("python", f'exec {sys.executable} {SUPPORT / "gpu_stand_in.py"} "$@"')
        self.add_program("ninja", "")

    def add_program(self, name, line):
        program = self._folder / name
        program.write_text(f"#!/bin/sh\n{line}\n")
        program.chmod(0o755)
        return str(program)

    def launch(self, engine, **fields):
        environment = {"STAND_IN_LOG": str(self._log), "CUDA_VISIBLE_DEVICES": "4,5,6,7"}
        return self.serve(engine, launch=True, engine_python=self.python, engine_env=environment, **fields)

    def serve(self, engine, **fields):
        fields = {"model_name": self._model, "tokenizer": self._model, "timeout": 20, **fields}
        self.url = self._project.start_mesh(mesh({f"{engine}_model": fields})).url("model")
        return request(f"{self.url}/weights").json["abilities"]

    @contextlib.contextmanager
    def running(self, engine, port, *flags):
        def answers():
            with contextlib.suppress(ConnectionError):
                return request(f"http://127.0.0.1:{port}/health").status == 200

        start = ["sglang.launch_server", "--model-path"] if engine == "sglang" else ["serve"]
        environment = os.environ | {"STAND_IN_LOG": str(self._log), "PATH": str(self._folder)}
        command = [self.python, "-m", *start, self._model, "--port", str(port), *flags]
        with subprocess.Popen(command, env=environment) as process:
            try:
                wait_for(answers)
                yield process
            finally:
                process.kill()

    def release(self):
        return request(f"{self.url}/weights/release", {})

    def sample(self):
        reply = request(f"{self.url}/v1/completions", {"prompt": [3], "max_tokens": 2})
        assert reply.status == 200, reply.text

    def orders(self):
        """Since they were last asked for."""
        lines = self._log.read_text().splitlines()
        self._log.write_text("")
        return lines


@pytest.fixture
def stand_in(project, weights):
    return StandIn(project, weights / "start")


@pytest.mark.parametrize("engine", ENGINES)
def test_it_sleeps_once_and_holds_requests_until_the_next_weights(stand_in, weights, engine):
    abilities = stand_in.launch(engine, training={}, tp_size=2, engine_args=["--dtype", "half"])
    assert abilities["gpus"] == ["card4", "card5"]
    assert (abilities["dtype"], abilities["takes_adapters"]) == ("float16", False)
    assert [stand_in.release().status for _ in range(2)] == [200, 200]
    with ThreadPoolExecutor() as pool:
        held = pool.submit(stand_in.sample)
        with pytest.raises(TimeoutError):
            held.result(1)
        push(stand_in.url, weights / "whole", 1)
        held.result()
    assert stand_in.orders() == ["sleep", "wake", "load whole", "sample whole"]


@pytest.mark.parametrize("engine", ENGINES)
def test_only_the_adapter_is_loaded_after_sleep_unless_whole_weights_came_between(stand_in, weights, engine):
    def turn(name, version):
        assert stand_in.release().status == 200
        push(stand_in.url, weights / name, version, None if name == "whole" else ADAPTER)
        stand_in.sample()
        sleep, wake, *orders = stand_in.orders()
        assert (sleep, wake) == ("sleep", "wake")
        return orders

    assert stand_in.launch(engine, training=LORA)["takes_adapters"]
    assert turn("adapter1", 1) == ["load adapter1", "sample start with adapter1"]
    assert turn("adapter2", 2) == ["unload adapter1", "load adapter2", "sample start with adapter2"]
    assert turn("whole", 3) == ["unload adapter2", "load whole", "sample whole"]
    assert turn("adapter1", 4) == ["load start", "load adapter1", "sample start with adapter1"]


def test_an_engine_that_ignores_its_key_is_not_used(stand_in, project, weights):
    fields = {"model_name": str(weights / "start"), "launch": True, "engine_python": stand_in.python}
    project.write("mesh.yaml", mesh({"sglang_model": fields | {"engine_args": ["--tokenizer-worker-num", 2]}}))
    refused = project.run("ng_run", "+config_paths=[mesh.yaml]", "+head_server.port=0", status=2)
    assert "SGLang answers without its key" in refused.stderr


def test_each_launched_engine_adds_the_gpus_that_it_uses(stand_in):
    assert stand_in.launch("sglang", engines=3)["gpus"] == ["card4", "card5", "card6"]


@pytest.mark.parametrize(("engine", "flag"), [("sglang", "--enable-memory-saver"), ("vllm", "--enable-sleep-mode")])
def test_an_attached_engine_is_found_on_its_gpu_and_refuses_to_pretend_sleep(project, stand_in, engine, flag):
    port = free_port()
    with stand_in.running(engine, port) as process:
        listing = f"{process.pid}, GPU-ours\\n{os.getpid()}, GPU-other\\n4194305, GPU-of-another-container\\n"
        folder = os.path.dirname(stand_in.add_program("nvidia-smi", f"printf '{listing}'"))
        project.env["PATH"] = f"{folder}:{os.environ['PATH']}"
        abilities = stand_in.serve(engine, base_url=f"http://127.0.0.1:{port}", training=LORA)
        assert (abilities["gpus"], abilities["takes_adapters"]) == (["ours"], False)
        refusal = stand_in.release()
        assert (refusal.status, flag in refusal.text) == (400, True)
        stand_in.sample()


def test_an_attached_sglang_gets_back_what_sleep_dropped_and_what_a_restart_lost(stand_in, weights):
    port = free_port()
    flags = ["--enable-memory-saver", "--enable-lora", "--max-lora-rank", "8", "--lora-target-modules", "all"]
    with stand_in.running("sglang", port, *flags):
        stand_in.serve("sglang", base_url=f"http://127.0.0.1:{port}", training=LORA, timeout=2)
        stand_in.release()
        assert "has released its memory" in request(f"{stand_in.url}/v1/completions", {"prompt": [3]}).text
        push(stand_in.url, weights / "adapter1", 1, ADAPTER)
        assert stand_in.orders() == ["sleep", "wake", "load start", "load adapter1"]
    with stand_in.running("sglang", port, *flags):
        stand_in.sample()
        assert stand_in.orders() == ["load adapter1", "sample start with adapter1"]
        stand_in.release()
    # It would die if it were asked for memory that this process has not released.
    with stand_in.running("sglang", port, *flags):
        push(stand_in.url, weights / "whole", 2)
        assert stand_in.orders() == ["sleep", "load whole"]
