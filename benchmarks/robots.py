"""Environment steps a second while PPO trains on CartPole-v1, beside Stable-Baselines3.

Both get the same networks, environments, steps for each update, epochs, mini-batches and learning rate, and one torch
thread in each process. Each writes a line for each update, and is timed from its first line to its last, which leaves
out the start of both. Logs stay in .cache/bench/robots/.
"""

import argparse
import json
import shutil
import subprocess
import sys
import time
from dataclasses import asdict, dataclass
from pathlib import Path

from benchmarks.processes import cpu_seconds, log_of, started
from benchmarks.products import CACHE, OUR_BIN, Product

SB3_VERSION = "2.9.2"
HOME, SB3_HOME = CACHE / "robots", CACHE / f"sb3-{SB3_VERSION}"


@dataclass(frozen=True)
class Shape:
    name: str
    envs: int
    steps: int
    mini_batch: int
    learning_rate: float
    updates: int
    epochs: int = 10


# The shipped recipe's; then Stable-Baselines3's defaults, on eight environments and on one.
SHAPES = [
    Shape("recipe", 20, 500, 250, 1e-3, updates=8),
    Shape("eight", 8, 2048, 64, 3e-4, updates=3),
    Shape("one", 1, 2048, 64, 3e-4, updates=6),
]


def ours(shape: Shape) -> list[str]:
    fields = {"max_steps": shape.updates, "learning_rate": shape.learning_rate, "validation_limit": 1, "device": "cpu"}
    fields |= {
        "embodied.epochs": shape.epochs,
        "embodied.mini_batch_size": shape.mini_batch,
        "embodied.reward_scale": 1,
    }
    arguments = [f"+trainer.{name}={value}" for name, value in fields.items()]
    arguments += [f"+cartpole_agent.num_envs={shape.envs}", f"+cartpole_agent.rollout_steps={shape.steps}"]
    return [
        "ng_train",
        "+config_paths=[configs/train_cartpole.yaml]",
        "+output_dir=.",
        "+policy_model.device=cpu",
        *arguments,
    ]


def measure(name: str, command: list[str], shape: Shape, imports: str = "") -> float:
    folder = HOME / shape.name / name
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    marks: list[tuple[float, float]] = []
    product = Product(name, OUR_BIN, folder, {"PYTHONPATH": imports})
    with started(product, command) as process:
        for count in (1, shape.updates):
            while len(rows := updates_in(folder / "metrics.jsonl")) < count:
                if process.poll():
                    sys.exit(f"A run failed; see {log_of(product, command)}")
                time.sleep(0.02)
            marks.append((time.perf_counter(), cpu_seconds()))
        process.wait()
    seconds, cpu = (last - first for first, last in zip(*marks, strict=True))
    steps = sum(row["environment_steps"] for row in rows[1:])
    rates = f"{steps / seconds:6.0f} steps a second, {steps / cpu:6.0f} a CPU second"
    print(f"  {name:9} {rates}; last reward {rows[-1]['reward_mean']:.0f}")
    return steps / seconds


def updates_in(path: Path) -> list[dict[str, float]]:
    lines = path.read_bytes().split(b"\n")[:-1] if path.exists() else []
    return [json.loads(line) for line in lines if b'"environment_steps"' in line]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.robots", description=__doc__)
    parser.add_argument("--shape", choices=[shape.name for shape in SHAPES], help="run only this one")
    args = parser.parse_args()
    if not (SB3_HOME / "stable_baselines3").exists():
        # Without its dependencies, so that both sides use the same torch and Gymnasium.
        install = ["pip", "install", "--quiet", "--python", sys.executable, "--no-deps", "--target", SB3_HOME]
        subprocess.run([OUR_BIN / "uv", *install, f"stable-baselines3=={SB3_VERSION}"], check=True)
    for shape in (shape for shape in SHAPES if args.shape in (None, shape.name)):
        print(f"{shape.name}: {shape.envs} x {shape.steps} steps, {shape.epochs} epochs in {shape.mini_batch}s")
        peer = ["python", str(Path(__file__).with_name("sb3_ppo.py")), json.dumps(asdict(shape))]
        ratio = measure("Rollmesh", ours(shape), shape) / measure("SB3", peer, shape, str(SB3_HOME))
        print(f"  {ratio:.2f} times as many steps a second", flush=True)


if __name__ == "__main__":
    main()
