"""How many times the agent and the trainer hold a step's frames, at LIBERO's sizes and under the default limits.

It trains three steps twice, with two cameras of 256 and of 8 pixels a side. The difference in a process's peak
memory is set against the bytes of one step's frames.
"""

import contextlib
import json
import re
import shutil
import sys
import time
from pathlib import Path

import psutil

from benchmarks.processes import log_of, started
from benchmarks.products import CACHE, OUR_BIN, Product

PARTS = Path(__file__).with_name("camera_parts.py")
ROLLOUTS = 2
ENVS = 8
CHUNKS = 100
SIZE = 256


def config_for(size: int) -> dict[str, object]:
    simulator = {"env_id": f"{PARTS}:TwoCameras", "env_kwargs": {"size": size}, "max_episode_steps": CHUNKS}
    model = {"resources_server": "env", "network": f"{PARTS}:Fidget", "device": "cpu"}
    agent = {"model_server": "model", "resources_server": "env", "num_envs": ENVS}
    trainer = {"model_server": "model", "train_fpath": "rows.jsonl", "max_steps": 3, "device": "cpu"}
    trainer |= {"group_size": ROLLOUTS, "groups_per_step": 1, "embodied": {"epochs": 1, "mini_batch_size": 32}}
    return {
        "env": {"resources_servers": {"gymnasium_env": simulator}},
        "model": {"responses_api_models": {"action_model": model}},
        "agent": {"responses_api_agents": {"embodied_agent": agent}},
        "trainer": {"trainer_server": {"policy_trainer": trainer}},
    }


def peaks_of_run(folder: Path, size: int) -> dict[str, int]:
    """Each server's peak resident bytes, by its key."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    (folder / "mesh.yaml").write_text(json.dumps(config_for(size)))
    (folder / "rows.jsonl").write_text('{"prompt": "Fidget."}\n')
    product = Product("frames", OUR_BIN, folder, {})
    command = ["ng_train", "+config_paths=[mesh.yaml]", "+output_dir=run"]
    peaks = {}
    with started(product, command) as process:
        while process.poll() is None:
            # A process may end at any moment.
            with contextlib.suppress(psutil.Error, OSError, TypeError, IndexError):
                for child in psutil.Process(process.pid).children():
                    status = Path(f"/proc/{child.pid}/status").read_text()
                    peaks[child.cmdline()[-1]] = 1024 * int(re.search(r"VmHWM:\s+(\d+)", status)[1])
            time.sleep(0.1)
    if process.returncode:
        sys.exit(f"A run failed; see {log_of(product, command)}")
    return peaks


def main() -> None:
    folder = CACHE / "frames"
    without = peaks_of_run(folder, 8)
    peaks = peaks_of_run(folder, SIZE)
    frame_bytes = ROLLOUTS * ENVS * CHUNKS * 2 * SIZE**2 * 3
    print(
        f"A step has {frame_bytes / 1e6:.0f} MB of frames: {ROLLOUTS} rollouts x {ENVS} environments x {CHUNKS} chunks"
    )
    for key in ("agent", "trainer"):
        added = peaks[key] - without[key]
        print(f"  {key:8} {added / 1e6:5.0f} MB more at its peak, {added / frame_bytes:.2f} times the frames")
    print(f"  its saved episodes take {(folder / 'run/episodes/step_1.jsonl').stat().st_size / 1e6:.2f} MB")


if __name__ == "__main__":
    main()
