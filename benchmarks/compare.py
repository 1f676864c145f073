"""The peak memory of `ng_compare` on two large runs.

python -m benchmarks.compare [--rollouts 100000]
"""

import argparse
import json
import os
import random
import subprocess
import tempfile
from pathlib import Path

import orjson

from benchmarks.products import OUR_BIN

# B is right this much more often than A.
GAIN = 0.05


def write_run(path: Path, tasks: int, repeats: int, gain: float) -> None:
    """Write rows as the collector does, of about 2 kB each. Each run has the dataset in an order of its own."""
    chance = random.Random(path.name)
    order = chance.sample(range(tasks), tasks)
    with path.open("wb") as file:
        for index, task in enumerate(order):
            question = f"Task {task}: " + "How many orders did each customer place? " * 6
            for repeat in range(repeats):
                correct = float(chance.random() < 0.2 + 0.15 * (task % 5) + gain)
                content = [{"type": "output_text", "text": chance.randbytes(600).hex()}]
                row = {
                    "question": question,
                    "difficulty": task % 5,
                    "responses_create_params": {"input": [{"role": "user", "content": question}]},
                    "response": {"output": [{"type": "message", "role": "assistant", "content": content}]},
                    "termination": "completed",
                    "reward": correct,
                    "rewards": {"correct": correct},
                    "_ng_verdict_fields": ["rewards"],
                    "_ng_task_index": index,
                    "_ng_rollout_index": repeat,
                }
                file.write(orjson.dumps(row) + b"\n")


def peak_megabytes(a: Path, b: Path, tasks: int) -> float:
    """Run the command, and check that it has paired every task and found the gain."""
    command = [OUR_BIN / "ng_compare", a, b, "+by=difficulty", "+compare.format=json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        assert process.stdout
        overall = json.load(process.stdout)[0]
        _, _, usage = os.wait4(process.pid, 0)
    assert overall["tasks"] == tasks
    assert abs(overall["difference"] - GAIN) < 4 * overall["stderr"]
    return usage.ru_maxrss * 1024 / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rollouts", type=int, default=100_000)
    rollouts = parser.parse_args().rollouts
    print("| Each run | Both files, MB | Peak memory, MB |\n|---|---|---|")
    for repeats in (8, 1):
        tasks = rollouts // repeats
        with tempfile.TemporaryDirectory() as folder:
            a = Path(folder, "a.jsonl")
            b = Path(folder, "b.jsonl")
            write_run(a, tasks, repeats, gain=0)
            write_run(b, tasks, repeats, gain=GAIN)
            size = (a.stat().st_size + b.stat().st_size) / 1e6
            print(f"| {tasks:,} tasks x {repeats} | {size:.0f} | {peak_megabytes(a, b, tasks):.0f} |")


if __name__ == "__main__":
    main()
