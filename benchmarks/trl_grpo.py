"""TRL's side of the training benchmarks: reads job.json in the working folder and writes trl_steps.jsonl."""

import json
import time
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from benchmarks.letter_share import share_of_e
from resources_servers.example_who_is_where.app import first_name_is


class Timer(TrainerCallback):
    """It writes each step's row when TRL logs that step, which is right after it."""

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self.started = time.perf_counter()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        self.seconds = time.perf_counter() - self.started

    def on_log(self, *_: Any, logs: dict[str, float], **__: Any) -> None:
        if "reward" in logs:
            row = {"reward_mean": logs["reward"], "sampled_tokens_mean": logs["completions/mean_length"]}
            with open("trl_steps.jsonl", "a") as file:
                print(json.dumps({"step_seconds": self.seconds, **row}), file=file)


def main() -> None:
    job, on_gpu = json.loads(Path("job.json").read_text()), torch.cuda.is_available()

    def reward(completions: list[Any], answer: list[str], **_: Any) -> list[float]:
        texts = [completion[0]["content"] for completion in completions]
        if job["name"] == "long":
            return list(map(share_of_e, texts))
        return [float(first_name_is(*pair)) for pair in zip(answer, texts, strict=True)]

    config = GRPOConfig(
        output_dir="trl",
        max_steps=job["steps"],
        num_generations=job["group_size"],
        max_completion_length=job["limit"],
        shuffle_dataset=False,
        learning_rate=2e-5,
        lr_scheduler_type="constant",
        beta=0.0,
        bf16=on_gpu,
        use_cpu=not on_gpu,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        **job["options"],
    )
    lora = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear") if job.get("lora") else None
    tasks = Dataset.from_list(job["tasks"])
    GRPOTrainer(job["model"], reward, config, tasks, callbacks=[Timer()], peft_config=lora).train()


if __name__ == "__main__":
    main()
