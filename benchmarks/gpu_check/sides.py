"""Steps of a workload, by `ng_train` on its default settings and by TRL. Each ends at its deadline at the latest."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from benchmarks.gpu_check.workload import Workload
from benchmarks.products import OUR_BIN
from benchmarks.training import TRL_HOME

REPOSITORY = Path(__file__).resolve().parents[2]
Rows = list[dict[str, Any]]
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}


def with_rollmesh(
    workload: Workload, model: Path, folder: Path, steps: int, deadline: float, shared: dict[str, Any]
) -> Rows:
    """`shared` are fields for both the policy and the trainer."""
    folder.mkdir(parents=True)
    prompts = workload.prompts(steps + 1)
    (folder / "tasks.jsonl").write_text("".join(json.dumps({"prompt": prompt}) + "\n" for prompt in prompts))
    policy = {"model_name": str(model), "max_new_tokens": workload.reply_tokens, **shared}
    trainer = {"model_server": "policy", "train_fpath": "tasks.jsonl", "lora": workload.lora, **shared}
    trainer |= {"groups_per_step": workload.groups, "group_size": workload.group_size}
    verifier = {"letters": {"entrypoint": str(REPOSITORY / "benchmarks/letter_share.py")}}
    config = {
        "policy": {"responses_api_models": {"transformers_model": policy}},
        "letters": {"resources_servers": verifier},
        "agent": {"responses_api_agents": {"simple_agent": {"model_server": "policy", "resources_server": "letters"}}},
        "trainer": {"trainer_server": {"policy_trainer": trainer}},
    }
    (folder / "mesh.yaml").write_text(json.dumps(config))
    command = [str(OUR_BIN / "ng_train"), "+config_paths=[mesh.yaml]", "+output_dir=run"]
    return rows_of(command, folder, folder / "run/metrics.jsonl", steps, deadline, {})


def with_trl(workload: Workload, model: Path, folder: Path, steps: int, deadline: float) -> Rows:
    """With its own defaults, in micro-batches of 16 sequences."""
    folder.mkdir(parents=True)
    rows = workload.groups * workload.group_size
    tasks = [{"prompt": [{"role": "user", "content": prompt}], "answer": ""} for prompt in workload.prompts(steps)]
    options = {
        "per_device_train_batch_size": min(rows, 16),
        "gradient_accumulation_steps": rows // min(rows, 16),
        "model_init_kwargs": {"dtype": "bfloat16" if workload.lora else "float32"},
        "gradient_checkpointing": True,
    }
    job = {"name": "long", "model": str(model), "tasks": tasks, "steps": steps, "limit": workload.reply_tokens}
    job |= {"group_size": workload.group_size, "lora": workload.lora, "options": options}
    (folder / "job.json").write_text(json.dumps(job))
    imports = {"PYTHONPATH": os.pathsep.join(map(str, (TRL_HOME, REPOSITORY)))}
    command = [sys.executable, "-m", "benchmarks.trl_grpo"]
    return rows_of(command, folder, folder / "trl_steps.jsonl", steps, deadline, imports)


def rows_of(
    command: list[str], folder: Path, file: Path, count: int, deadline: float, variables: dict[str, str]
) -> Rows:
    """The command is killed once it has written its rows, so that it saves no checkpoint."""

    def rows() -> Rows:
        return [json.loads(line) for line in file.read_bytes().split(b"\n")[:-1]] if file.exists() else []

    env = os.environ | OFFLINE | variables
    with (
        (folder / "log").open("w") as log,
        subprocess.Popen(command, cwd=folder, env=env, stdout=log, stderr=log) as process,
    ):
        try:
            while process.poll() is None and len(rows()) < count and time.monotonic() < deadline:
                time.sleep(0.2)
        finally:
            process.kill()
    return rows()[:count]
