"""The loss and gradient of one of TRL's trainers on the batch in job.json, written to trl.pt."""

import json
from pathlib import Path

import torch
import transformers
from datasets import Dataset
from trl import DPOConfig, DPOTrainer, GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer

job = json.loads(Path("job.json").read_text())
rows = job["rows"]
model = transformers.AutoModelForCausalLM.from_pretrained(job["model"], dtype="float32")
tokenizer = transformers.AutoTokenizer.from_pretrained(job["reference"])
options = {"output_dir": "trl", "use_cpu": True, "bf16": False, "report_to": "none", "gradient_checkpointing": False}
options |= {"per_device_train_batch_size": len(rows), **job["options"]}
given = {"model": model, "processing_class": tokenizer, "train_dataset": Dataset.from_list(rows)}


def padded(name):
    return torch.nn.utils.rnn.pad_sequence([torch.tensor(row[name]) for row in rows], batch_first=True)


if job["trainer"] == "grpo":
    trainer = GRPOTrainer(reward_funcs=lambda **_: [], args=GRPOConfig(num_generations=2, **options), **given)
    names = ("prompt_ids", "prompt_mask", "completion_ids", "completion_mask", "old_per_token_logps", "advantages")
    batch = {name: padded(name) for name in names}
    batch["num_items_in_batch"] = batch["completion_mask"].sum()
else:
    if job["trainer"] == "sft":
        trainer = SFTTrainer(args=SFTConfig(**options), **given)
    else:
        reference = transformers.AutoModelForCausalLM.from_pretrained(job["reference"], dtype="float32")
        trainer = DPOTrainer(ref_model=reference, args=DPOConfig(**options), **given)
    batch = trainer.data_collator(list(trainer.train_dataset))
trainer.current_gradient_accumulation_steps = 1
loss = trainer.compute_loss(trainer.model.train(), batch)
loss.backward()
gradient = torch.cat([parameter.grad.flatten() for parameter in trainer.model.parameters()])
torch.save({"loss": loss.item(), "gradient": gradient}, "trl.pt")
