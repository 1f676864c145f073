"""Run the GPU tests, and then the reference step beside TRL's GRPOTrainer, offline and on random weights.

Each result is printed as it comes. A part that has no time left is left out, and the exit status is then 1.
"""

import argparse
import importlib.util
import multiprocessing
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

from benchmarks.gpu_check.pi0 import ENVIRONMENTS, save_pi0, with_pi0
from benchmarks.gpu_check.sides import REPOSITORY, Rows, with_rollmesh, with_trl
from benchmarks.gpu_check.workload import WORKLOADS, Card, Workload, measure_card, save_model
from benchmarks.products import CACHE
from benchmarks.training import TRL_HOME, TRL_VERSION, mean

HOME = CACHE / "gpu_check"
# The first of each only warms up.
OUR_STEPS, TRL_STEPS = 3, 2
PI0_STEPS = 2
PI0 = "pi0"
TEST_SECONDS = 150


class Check:
    def __init__(self, minutes: float, device: str, logs: Path) -> None:
        self.deadline, self.device, self.logs = time.monotonic() + 60 * minutes, device, logs
        self.problems: list[str] = []

    def run_tests(self) -> None:
        command = [sys.executable, "-m", "pytest", "-m", "gpu", "-v", "--no-header", "tests/gpu"]
        try:
            limit = min(TEST_SECONDS, self.deadline - time.monotonic())
            if subprocess.run(command, cwd=REPOSITORY, timeout=limit).returncode:
                self.problems.append("the GPU tests did not pass")
        except subprocess.TimeoutExpired:
            self.problems.append("the GPU tests ran out of time; run them with pytest -m gpu")

    def time_steps(self, key: str, model: Path, card: Card, with_peer: bool) -> None:
        workload = WORKLOADS[key]
        sampling, update = workload.floor(card)
        say(
            f"{workload.name}. The floor is {sampling + update:.2f} s: {sampling:.2f} to sample, {update:.2f} to update"
        )
        ours = self._ours(workload, model, key, OUR_STEPS, {})[1:]
        if ours:
            step, sync = mean(ours, "step_seconds"), mean(ours, "sync_seconds")
            say(f"  Rollmesh: {step:.2f} s a step, {step / (sampling + update):.2f} times the floor")
            for name, floor in (("sample", sampling), ("update", update)):
                seconds = mean(ours, f"{name}_seconds")
                say(f"    {name} {seconds:.2f} s, {seconds / floor:.2f} times its floor")
            say(f"    weight sync {sync:.3f} s, {sync / step:.1%} of the step")
            length, rate = mean(ours, "sampled_tokens_mean"), mean(ours, "sampled_tokens_per_second")
            say(f"    replies of {length:.0f} tokens, {rate:,.0f} tokens a second")
            say(f"    the update uses {mean(ours, 'update_mfu'):.0%} of the card's arithmetic")
            say(f"    the trainer's peak memory is {ours[-1]['peak_memory_gb']:.1f} GB")
            say(f"    sampler-trainer gap {mean(ours, 'logprob_abs_diff'):.2g}")
        if with_peer:
            folder = self.logs / f"{key}_trl"
            theirs = self._complete(with_trl(workload, model, folder, TRL_STEPS, self.deadline), TRL_STEPS, folder)[1:]
            if theirs:
                seconds = mean(theirs, "step_seconds")
                say(f"  TRL {TRL_VERSION}: {seconds:.2f} s a step, {seconds / (sampling + update):.1f} times the floor")
            if theirs and ours:
                say(f"  Rollmesh is {seconds / step:.1f} times faster than TRL")

    def measure_float16_gap(self, key: str, model: Path) -> None:
        """On a smaller step and without compiling, neither of which the gap depends on."""
        workload = replace(WORKLOADS[key], groups=2, reply_tokens=min(128, WORKLOADS[key].reply_tokens))
        for row in self._ours(workload, model, f"{key}_float16", 1, {"dtype": "float16", "compile": False}):
            say(f"  In float16 the sampler-trainer gap is {row['logprob_abs_diff']:.2g}")

    def time_pi0(self, model: Path) -> None:
        say(f"π0 at its real size, on {ENVIRONMENTS[self.device]} observations a step")
        folder = self.logs / "pi0"
        rows = with_pi0(model, folder, PI0_STEPS, self.deadline, self.device)
        for row in self._complete(rows, PI0_STEPS, folder)[1:]:
            parts = ", ".join(f"{name} {row[f'{name}_seconds']:.2f} s" for name in ("sample", "update", "sync"))
            say(f"  Rollmesh: {row['step_seconds']:.2f} s a step: {parts}")
            say(f"    sampler-trainer gap {row['logprob_abs_diff']:.2g}")
            if not row.get("grad_norm"):
                self.problems.append("π0 had no gradient, or none that is finite")

    def _ours(self, workload: Workload, model: Path, name: str, steps: int, fields: dict[str, Any]) -> Rows:
        folder, fields = self.logs / name, fields | ({"device": "cpu"} if self.device == "cpu" else {})
        rows = self._complete(with_rollmesh(workload, model, folder, steps, self.deadline, fields), steps, folder)
        for line in (folder / "log").read_text(errors="replace").splitlines():
            if "weights go to" in line or "take turns" in line or "WARNING" in line:
                say(f"  {line[:400]}")
            if "which is slower" in line or "one by one" in line:
                self.problems.append(f"{name} did without a fast path")
        return rows

    def _complete(self, rows: Rows, steps: int, folder: Path) -> Rows:
        if len(rows) < steps:
            cause = "ran out of time" if time.monotonic() > self.deadline else "failed"
            self.problems.append(f"{folder.name} {cause} after {len(rows)} of {steps} steps; see {folder / 'log'}")
            say(f"  {self.problems[-1]}")
        return rows


def say(text: str) -> None:
    print(text, flush=True)


def apart(function: Callable[..., Any], *arguments: Any) -> Any:
    """In a process of its own, so that this one holds none of the card's memory."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_check", description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=[*WORKLOADS, PI0], default=["0.6B", "4B", PI0])
    parser.add_argument("--minutes", type=float, default=9.5, help="no part runs past this (%(default)s)")
    parser.add_argument("--skip", nargs="+", choices=["tests", "trl", "float16"], default=[])
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu only tries this script out")
    parser.add_argument("--logs", type=Path, default=HOME, help="where each run gets a new folder")
    args = parser.parse_args()
    if args.minutes <= 0:
        parser.error("--minutes must be above 0")
    args.logs.mkdir(parents=True, exist_ok=True)
    check = Check(args.minutes, args.device, Path(tempfile.mkdtemp(dir=args.logs.resolve(), prefix="run_")))
    try:
        card = apart(measure_card, args.device)
    except (RuntimeError, AssertionError) as error:
        sys.exit(f"torch can't use a GPU here: {error}")
    say(f"{card.name}: copies {card.bytes_per_second / 1e12:.2f} TB/s, multiplies at {card.flops / 1e12:.3g} TFLOP/s")
    with_peer = "trl" not in args.skip
    if with_peer and not ((TRL_HOME / "trl").exists() or importlib.util.find_spec("trl")):
        check.problems.append(f"TRL was left out, because trl=={TRL_VERSION} is not installed")
        with_peer = False
    if "tests" not in args.skip:
        check.run_tests()
    for key in dict.fromkeys(args.workloads):
        if time.monotonic() > check.deadline:
            check.problems.append(
                f"no time was left for {key}; raise --minutes, or pass --workloads {key} --skip tests"
            )
            continue
        model = check.logs / "model"
        try:
            if key == PI0:
                apart(save_pi0, model, args.device)
                check.time_pi0(model)
                continue
            apart(save_model, WORKLOADS[key], model, args.device)
            check.time_steps(key, model, card, with_peer)
            if key == args.workloads[0] and "float16" not in args.skip:
                check.measure_float16_gap(key, model)
        finally:
            shutil.rmtree(model, ignore_errors=True)
    say(f"Logs are in {check.logs}")
    sys.exit("\n".join(["Not all went well:", *dict.fromkeys(check.problems)]) if check.problems else 0)


if __name__ == "__main__":
    main()
