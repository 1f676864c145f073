"""Whole training steps, with sampling and weight sync, beside TRL's GRPOTrainer.

Both get the same starting weights, tasks in the same order, batch, learning rate and precision, without activation
checkpointing or a KL term. Logs stay in .cache/bench/training/.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from benchmarks.products import CACHE, OUR_BIN

TRL_VERSION = "1.20.0"
HOME, TRL_HOME = CACHE / "training", CACHE / f"trl-{TRL_VERSION}"
SUBJECTS = ["a fox", "a lighthouse", "a long winter", "two robots", "a lost key", "an old bridge"]


@dataclass(frozen=True)
class Shape:
    name: str
    steps: int
    groups: int
    group_size: int
    limit: int


SHAPES = [Shape("quickstart", 10, 8, 8, 8), Shape("long", 3, 4, 4, 128)]


def with_rollmesh(shape: Shape, model: str) -> list[dict[str, Any]]:
    folder = HOME / shape.name
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    fields = {"groups_per_step": shape.groups, "group_size": shape.group_size, "max_steps": shape.steps}
    fields |= {"learning_rate": "2e-5"}
    fields |= {"validation_limit": 1, "save_episodes": "all", "activation_checkpointing": "false"}
    arguments = [f"+trainer.{name}={value}" for name, value in fields.items()]
    arguments += [f"+policy_model.max_new_tokens={shape.limit}", f"+policy_model.model_name={model}"]
    if shape.name == "long":
        stories = ({"prompt": f"Write a long story about {subject}."} for subject in SUBJECTS)
        (folder / "stories.jsonl").write_text("".join(json.dumps(row) + "\n" for row in stories))
        verifier = Path(__file__).with_name("letter_share.py")
        arguments += [f"+who_is_where.entrypoint={verifier}", "+train_fpath=stories.jsonl"]
    command = [str(OUR_BIN / "ng_train"), "+config_paths=[configs/train_quickstart.yaml]", "+output_dir=.", *arguments]
    run(command, folder, "rollmesh.log")
    return [row for row in read(folder / "metrics.jsonl") if "step_seconds" in row]


def with_trl(shape: Shape, model: str) -> list[dict[str, Any]]:
    folder, tasks = HOME / shape.name, []
    for step in range(1, shape.steps + 1):
        for row in read(folder / f"episodes/step_{step}.jsonl")[:: shape.group_size]:
            tasks.append({"prompt": row["responses_create_params"]["input"], "answer": row.get("expected_answer", "")})
    options = {
        "per_device_train_batch_size": shape.groups * shape.group_size,
        "model_init_kwargs": {"dtype": "float32"},
        "gradient_checkpointing": False,
    }
    (folder / "job.json").write_text(json.dumps({**vars(shape), "model": model, "tasks": tasks, "options": options}))
    run([sys.executable, "-m", "benchmarks.trl_grpo"], folder, "trl.log", [TRL_HOME, Path(__file__).parent.parent])
    return read(folder / "trl_steps.jsonl")


def run(command: list[str], folder: Path, log: str, imports: list[Path] | None = None) -> None:
    env = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, imports or [])), "HF_HUB_DISABLE_TELEMETRY": "1"}
    with (folder / log).open("w") as file:
        if subprocess.run(command, cwd=folder, env=env, stdout=file, stderr=file).returncode:
            sys.exit(f"A run failed; see {folder / log}")


def read(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def mean(rows: list[dict[str, Any]], name: str) -> float:
    return fmean(row[name] for row in rows)


def install_trl() -> None:
    if not (TRL_HOME / "trl").exists():
        # Without its dependencies, so that both sides use the same torch and transformers.
        install = ["pip", "install", "--quiet", "--python", sys.executable, "--no-deps", "--target", TRL_HOME]
        subprocess.run([OUR_BIN / "uv", *install, f"trl=={TRL_VERSION}"], check=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.training", description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--shape", choices=[shape.name for shape in SHAPES], help="run only this one")
    args = parser.parse_args()
    install_trl()
    for shape in (shape for shape in SHAPES if args.shape in (None, shape.name)):
        print(f"{shape.name}: {shape.steps} steps of {shape.groups} x {shape.group_size}, up to {shape.limit} tokens")
        ours, theirs = with_rollmesh(shape, args.model), with_trl(shape, args.model)
        for name, rows in (("Rollmesh", ours), (f"TRL {TRL_VERSION}", theirs)):
            replies = (
                f"replies of {mean(rows, 'sampled_tokens_mean'):.1f} tokens, reward {mean(rows, 'reward_mean'):.2f}"
            )
            print(f"  {name:11} {mean(rows, 'step_seconds'):6.1f} s a step; {replies}")
        parts = ", ".join(f"{part} {mean(ours, f'{part}_seconds'):.1f} s" for part in ("sample", "update", "sync"))
        print(f"  Ours: {parts}; {mean(ours, 'groups_skipped_share'):.0%} of groups skipped")
        print(f"  {mean(theirs, 'step_seconds') / mean(ours, 'step_seconds'):.2f} times faster", flush=True)


if __name__ == "__main__":
    main()
