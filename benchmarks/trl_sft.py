"""TRL's side of the SFT benchmark: reads job.json in the working folder and writes trl_steps.jsonl."""

import json
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from trl import SFTConfig, SFTTrainer

from benchmarks.trl_grpo import Timer


class StepTimer(Timer):
    def on_log(self, *_: Any, logs: dict[str, float], **__: Any) -> None:
        if "loss" in logs:
            with open("trl_steps.jsonl", "a") as file:
                print(json.dumps({"step_seconds": self.seconds, "loss": logs["loss"]}), file=file)


def main() -> None:
    job = json.loads(Path("job.json").read_text())
    on_gpu = torch.cuda.is_available()
    config = SFTConfig(
        output_dir="trl",
        max_steps=job["steps"],
        per_device_train_batch_size=job["batch_size"],
        learning_rate=2e-5,
        lr_scheduler_type="cosine",
        model_init_kwargs={"dtype": "float32"},
        gradient_checkpointing=False,
        bf16=on_gpu,
        use_cpu=not on_gpu,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
    )
    SFTTrainer(job["model"], config, train_dataset=Dataset.from_list(job["rows"]), callbacks=[StepTimer()]).train()


if __name__ == "__main__":
    main()
