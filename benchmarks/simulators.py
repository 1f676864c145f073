"""Camera steps a second through the mesh, beside the bare simulator on the same cores.

The bare side has a process for each environment, and none waits for another. Ours is whole training rollouts: the
agent, a policy that acts at random, and the fetching of the frames. Its environments are either one rollout, in which
each step waits for the slowest, or a rollout each. All reset once, and the sides take turns.
"""

import argparse
import asyncio
import contextlib
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.bare_simulator import ACTION_STD
from benchmarks.processes import cpu_seconds, log_of, started
from benchmarks.products import CACHE, OUR_BIN, Product
from ng_core.client.directory import Directory, ServerInstance
from ng_core.client.mesh import Mesh
from ng_core.jsontext import MAX_BODY_BYTES
from ng_core.protocol.episode import Episode
from tests.support.project import free_port
from tests.support.simulators import variables_for
from trainer_server.data.bulk import fetch_bulk

HERE = Path(__file__).parent
# The side of a picture, the steps of an episode, and further fields. Idle steps would favour us: we draw none of them.
SHAPES = {
    "libero": (256, 24, {"suite": "libero_object", "tasks": [0], "idle_steps": 0}),
    "maniskill": (128, 200, {"control_mode": "pd_ee_delta_pose", "instruction": "Fidget.", "reward": "environment"}),
}


@contextlib.contextmanager
def bare_processes(name: str, product: Product, count: int) -> Iterator[list[subprocess.Popen[str]]]:
    size, steps, _ = SHAPES[name]
    command = [sys.executable, str(HERE / "bare_simulator.py"), name, str(size), str(steps)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with contextlib.ExitStack() as stack:
        log = stack.enter_context(open(product.home / "bare.log", "w"))
        # Linux shares busy cores out by session, and each of our environments has its own.
        options = pipes | {"env": product.environment(), "stderr": log, "start_new_session": True}
        yield [stack.enter_context(subprocess.Popen(command, **options)) for _ in range(count)]


def play_bare(processes: list[subprocess.Popen[str]], seed: int) -> None:
    for index, process in enumerate(processes):
        print(seed + index, file=process.stdin, flush=True)
    for process in processes:
        if "played\n" not in process.stdout:
            sys.exit("The bare simulator failed; see bare.log in .cache/bench/simulators/")


async def play_ours(port: int, seed: int, expected_steps: int, rollouts: int, envs_each: int) -> None:
    url = f"http://127.0.0.1:{port}"
    agent = ServerInstance(process_name="agent", server_type="responses_api_agents", name="agent", url=url)
    directory = Directory(instances=[agent], max_body_bytes=MAX_BODY_BYTES, unreachable_timeout=60)

    async def play(mesh: Mesh, seed: int) -> None:
        row = {"responses_create_params": {"input": []}, "seed": seed, "num_envs": envs_each}
        scored = await mesh.call_json("agent", "/run?episode=true&bulk=true", json.dumps(row).encode())
        await fetch_bulk(mesh, "agent", Episode.model_validate(scored["episode"]))
        if scored["metrics"]["episode_steps"] != expected_steps:
            sys.exit("An episode ended early, so the sides did different work")

    async with contextlib.aclosing(Mesh(directory)) as mesh:
        await asyncio.gather(*(play(mesh, seed + index) for index in range(rollouts)))


def write_config(name: str, folder: Path, port: int, chunk_size: int) -> None:
    size, steps, fields = SHAPES[name]
    simulator = fields | {"image_size": [size, size], "max_episode_steps": steps, "device": "cpu"}
    model = {"resources_server": "env", "network": f"{HERE}/camera_parts.py:Fidget", "device": "cpu"}
    model |= {"chunk_size": chunk_size, "network_kwargs": {"std": ACTION_STD}}
    agent = {"model_server": "model", "resources_server": "env", "port": port}
    config = {
        "env": {"resources_servers": {name: simulator}},
        "model": {"responses_api_models": {"action_model": model}},
        "agent": {"responses_api_agents": {"embodied_agent": agent}},
    }
    (folder / "mesh.yaml").write_text(json.dumps(config))


def measure(name: str, envs: int, chunk_size: int, rounds: int) -> None:
    folder = CACHE / "simulators" / name
    folder.mkdir(parents=True, exist_ok=True)
    product = Product(name, OUR_BIN, folder, variables_for(name) | {"OMP_NUM_THREADS": "1"})
    steps = SHAPES[name][1]
    write_config(name, folder, port := free_port(), chunk_size)
    command = ["ng_run", "+config_paths=[mesh.yaml]", "+head_server.port=0"]
    with started(product, command) as mesh, bare_processes(name, product, envs) as bare:
        while "Ready." not in log_of(product, command).read_text():
            if mesh.poll() is not None:
                sys.exit(f"The mesh failed; see {log_of(product, command)}")
            time.sleep(0.2)
        sides = {
            "one rollout": lambda seed: asyncio.run(play_ours(port, seed, steps, 1, envs)),
            "bare": lambda seed: play_bare(bare, seed),
            "a rollout each": lambda seed: asyncio.run(play_ours(port, seed, steps, envs, 1)),
        }
        rates: dict[str, list[tuple[float, float]]] = {side: [] for side in sides}
        for seed in range(rounds + 1):
            for side, play in sides.items():
                began = time.perf_counter()
                cpu_before = cpu_seconds()
                play(seed)
                seconds = (time.perf_counter() - began, cpu_seconds() - cpu_before)
                if seed:  # The first round starts the processes.
                    rates[side].append((envs * steps / seconds[0], envs * steps / seconds[1]))
    print(f"{name}: {envs} environments x {steps} steps, in chunks of {chunk_size}")
    for side, measured in rates.items():
        wall, cpu = map(statistics.median, zip(*measured, strict=True))
        ratios = sorted(own[0] / bare[0] for own, bare in zip(measured, rates["bare"], strict=True))
        ratio = f"{statistics.median(ratios):.2f} of bare ({ratios[0]:.2f} to {ratios[-1]:.2f})"
        print(f"  {side:14} {wall:6.1f} steps a second, {cpu:6.1f} a CPU second, {ratio}")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.simulators", description=__doc__)
    parser.add_argument("--simulator", choices=list(SHAPES), help="run only this one")
    parser.add_argument("--envs", type=int, default=min(len(os.sched_getaffinity(0)), 8))
    parser.add_argument("--chunk-size", type=int, default=1, help="above 1, our LIBERO draws fewer pictures")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    for name in [args.simulator] if args.simulator else SHAPES:
        measure(name, args.envs, args.chunk_size, args.rounds)


if __name__ == "__main__":
    main()
