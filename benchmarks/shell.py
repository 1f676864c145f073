"""A trivial shell command through the mesh, beside a plain `docker exec` into the same container.

Ours is the `bash` tool as an agent calls it: through terminal_bench and the sandbox server into a shell in Docker.
"""

import json
import subprocess
import tempfile
import time
from collections.abc import Callable
from http.client import HTTPConnection
from pathlib import Path
from statistics import median, quantiles

import docker

from benchmarks.processes import serving
from benchmarks.products import OUR_BIN, Product

HEAD_PORT, PORT, CALLS = 11000, 18001, 200


def milliseconds(call: Callable[[], object]) -> list[float]:
    times = []
    for _ in range(CALLS):
        began = time.perf_counter()
        call()
        times.append(1000 * (time.perf_counter() - began))
    return times


def main() -> None:
    connection = HTTPConnection("127.0.0.1", PORT)

    def post(path: str, body: dict[str, str]) -> str:
        connection.request("POST", path, json.dumps(body), {"X-Rollout-Id": "benchmark.0"})
        return connection.getresponse().read().decode()

    def ours() -> None:
        assert post("/bash", {"command": "/bin/echo hi"}) == "hi\n[exit status 0]"

    with tempfile.TemporaryDirectory() as folder:
        task = Path(folder, "shell-benchmark")
        (task / "tests").mkdir(parents=True)
        for name in ("task.toml", "tests/test.sh"):
            (task / name).touch()
        command = ["ng_run", "+config_paths=[configs/check_tasks.yaml]", f"+terminal_bench.port={PORT}"]
        with serving(Product("Rollmesh", OUR_BIN, Path(folder)), command, HEAD_PORT, "/health"):
            post("/seed_session", {"task_name": task.name, "task_path": str(task)})
            [container] = docker.from_env().containers.list(filters={"name": f"tb__{task.name}"})
            plain = ["docker", "exec", container.name, "/bin/echo", "hi"]
            times = {
                "Rollmesh": milliseconds(ours),
                "docker exec": milliseconds(lambda: subprocess.run(plain, check=True, capture_output=True)),
                "exec_run of Docker's SDK": milliseconds(lambda: container.exec_run(plain[3:])),
            }
    for name, values in times.items():
        ratio = median(values) / median(times["Rollmesh"])
        slow = quantiles(values, n=100)[98]
        print(f"{name:25} median {median(values):6.1f} ms, 99th percentile {slow:6.1f} ms, {ratio:.1f} times ours")


if __name__ == "__main__":
    main()
