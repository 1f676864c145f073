"""Steps of π0 at its real size, on random weights: two cameras of 224 x 224, and chunks of 50 actions."""

import json
from pathlib import Path
from typing import Any

from benchmarks.gpu_check.sides import REPOSITORY, Rows, rows_of
from benchmarks.products import OUR_BIN

# The advantage of a single one would be normalised to 0.
ENVIRONMENTS = {"cuda": 64, "cpu": 2}
# It pays for every action. In a real task, random weights would earn nothing and so have no gradient.
_SIMULATOR = {"env_id": f"{REPOSITORY}/benchmarks/camera_parts.py:TwoCameras", "env_kwargs": {"size": 224}}
_JOINTS = 7


def save_pi0(folder: Path, device: str) -> None:
    import torch
    import transformers

    from ng_core.modeling.vla.blueprint import VlaBlueprint
    from ng_core.modeling.vla.loading import load_policy
    from ng_core.protocol.arrays import Spaces

    spaces = Spaces(state_size=2, images={"camera": (32, 32, 3)}, action_size=2, choices=None)
    small = VlaBlueprint.model_validate(
        {"family": "pi0", "new_model": {}, "cameras": {"base": "camera"}, "spaces": spaces}
    )
    tokenizer = load_policy(small, torch.float32).processor.tokenizer
    statistics = {f"{name}_mean": [0] * _JOINTS for name in ("state", "actions")}
    statistics |= {f"{name}_std": [1] * _JOINTS for name in ("state", "actions")}
    processor = transformers.PI0Processor(transformers.PI0ImageProcessor(), tokenizer, **statistics)
    config = transformers.PI0Config()
    config.vlm_config.image_token_id = processor.image_token_id
    with torch.device(device):
        model = transformers.PI0ForConditionalGeneration._from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)


def with_pi0(model: Path, folder: Path, steps: int, deadline: float, device: str) -> Rows:
    """PPO trains the expert, on one chunk from each environment."""
    folder.mkdir(parents=True)
    (folder / "tasks.jsonl").write_text(json.dumps({"prompt": "go to the red block"}) + "\n")
    shared: dict[str, Any] = {"device": device, "dtype": "bfloat16"}
    policy = {"family": "pi0", "model_name": str(model), "chunk_size": 5, "flow": {"steps": 4}, **shared}
    policy |= {"resources_server": "env", "cameras": {"base": "agentview", "left_wrist": "wrist"}}
    agent = {"model_server": "policy", "resources_server": "env", "num_envs": ENVIRONMENTS[device], "rollout_steps": 1}
    trainer = {"model_server": "policy", "train_fpath": "tasks.jsonl", "advantage": "gae", **shared}
    trainer |= {"groups_per_step": 1, "group_size": 1, "embodied": {"epochs": 1}}
    config = {
        "env": {"resources_servers": {"gymnasium_env": _SIMULATOR}},
        "policy": {"responses_api_models": {"vla_model": policy}},
        "agent": {"responses_api_agents": {"embodied_agent": agent}},
        "trainer": {"trainer_server": {"policy_trainer": trainer}},
    }
    (folder / "mesh.yaml").write_text(json.dumps(config))
    command = [str(OUR_BIN / "ng_train"), "+config_paths=[mesh.yaml]", "+output_dir=run"]
    return rows_of(command, folder, folder / "run/metrics.jsonl", steps, deadline, {})
