"""TRL's side of `benchmarks.training`: reads job.json in the working folder and writes trl_steps.jsonl."""

import json
import time
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from benchmarks.letter_share import share_of_e
from resources_servers.example_who_is_where.app import first_name_is


class Timer(TrainerCallback):
    def __init__(self) -> None:
        self.seconds: list[float] = []

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self.started = time.perf_counter()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.seconds.append(time.perf_counter() - self.started)


def main() -> None:
    job, timer, on_gpu = json.loads(Path("job.json").read_text()), Timer(), torch.cuda.is_available()

    def reward(completions: list[Any], answer: list[str], **_: Any) -> list[float]:
        texts = [completion[0]["content"] for completion in completions]
        if job["name"] == "long":
            return list(map(share_of_e, texts))
        return [float(first_name_is(*pair)) for pair in zip(answer, texts, strict=True)]

    config = GRPOConfig(
        output_dir="trl",
        max_steps=job["steps"],
        per_device_train_batch_size=job["groups"] * job["group_size"],
        num_generations=job["group_size"],
        max_completion_length=job["limit"],
        shuffle_dataset=False,
        learning_rate=2e-5,
        lr_scheduler_type="constant",
        beta=0.0,
        model_init_kwargs={"dtype": "float32"},
        bf16=on_gpu,
        use_cpu=not on_gpu,
        gradient_checkpointing=False,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
    )
    trainer = GRPOTrainer(job["model"], reward, config, Dataset.from_list(job["tasks"]), callbacks=[timer])
    trainer.train()
    logs = (log for log in trainer.state.log_history if "reward" in log)
    with open("trl_steps.jsonl", "w") as file:
        for seconds, log in zip(timer.seconds, logs, strict=True):
            row = {"reward_mean": log["reward"], "sampled_tokens_mean": log["completions/mean_length"]}
            print(json.dumps({"step_seconds": seconds, **row}), file=file)


if __name__ == "__main__":
    main()
