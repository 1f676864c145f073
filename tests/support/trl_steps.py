"""One step of TRL's trainers on out_sft.jsonl and out_preference.jsonl, loaded as docs/commands.md says."""

import json
import sys
from pathlib import Path

from datasets import load_dataset
from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer

for name, kind, config in (("sft", SFTTrainer, SFTConfig), ("preference", DPOTrainer, DPOConfig)):
    dataset = load_dataset("json", data_files=f"out_{name}.jsonl", split="train", cache_dir="cache")
    options = {"use_cpu": True, "bf16": False, "save_strategy": "no", "report_to": "none", "learning_rate": 1e-3}
    arguments = config(output_dir=name, max_steps=1, per_device_train_batch_size=len(dataset), **options)
    trainer = kind(sys.argv[1], args=arguments, train_dataset=dataset)
    before = trainer.model.lm_head.weight.clone()
    result = trainer.train()
    report = {"loaded": list(dataset), "rows": len(trainer.train_dataset), "steps": result.global_step}
    report |= {"loss": result.training_loss, "weights_changed": not before.equal(trainer.model.lm_head.weight)}
    Path(f"{name}.json").write_text(json.dumps(report))
