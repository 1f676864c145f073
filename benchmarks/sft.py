"""Steps of supervised fine-tuning, beside TRL's SFTTrainer.

Both get the same weights, chats, batch size, learning rate and precision, without activation checkpointing, and learn
only the replies. All chats of a shape are about as long, so that TRL pads little. Logs stay in .cache/bench/sft/.
"""

import argparse
import json
import random
import shutil
import sys
from pathlib import Path
from typing import Any

from benchmarks.products import CACHE, OUR_BIN
from benchmarks.training import SUBJECTS, TRL_HOME, TRL_VERSION, install_trl, mean, read, run

STEPS = 5
# The words of a prompt and of a reply, and the chats in a step.
SHAPES = {"short": (20, 20, 16), "long": (20, 250, 4)}


def chats(prompt_words: int, reply_words: int, count: int) -> list[dict[str, Any]]:
    chance = random.Random(0)
    words = " ".join(SUBJECTS).split()

    def message(role: str, length: int) -> list[dict[str, str]]:
        return [{"role": role, "content": " ".join(chance.choices(words, k=length))}]

    return [
        {"prompt": message("user", prompt_words), "completion": message("assistant", reply_words)} for _ in range(count)
    ]


def compare(name: str, model: str) -> None:
    prompt_words, reply_words, batch_size = SHAPES[name]
    folder = CACHE / "sft" / name
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    rows = chats(prompt_words, reply_words, STEPS * batch_size)
    (folder / "chats.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    job = {"model": model, "rows": rows, "steps": STEPS, "batch_size": batch_size}
    (folder / "job.json").write_text(json.dumps(job))

    command = [str(OUR_BIN / "ng_train"), "+config_paths=[configs/train_sft.yaml]", "+output_dir=run"]
    command += [f"+model_name={model}", "+train_fpath=chats.jsonl", f"+max_steps={STEPS}"]
    command += [f"+trainer.batch_size={batch_size}", "+trainer.activation_checkpointing=false"]
    run(command, folder, "rollmesh.log")
    run([sys.executable, "-m", "benchmarks.trl_sft"], folder, "trl.log", [TRL_HOME, Path(__file__).parent.parent])

    ours = mean(read(folder / "run/metrics.jsonl"), "step_seconds")
    theirs = mean(read(folder / "trl_steps.jsonl"), "step_seconds")
    print(f"{name}: {STEPS} steps of {batch_size} chats, with replies of {reply_words} words")
    print(
        f"  Rollmesh {ours:.2f} s a step, TRL {TRL_VERSION} {theirs:.2f} s: {theirs / ours:.2f} times faster",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sft", description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--shape", choices=list(SHAPES), help="run only this one")
    args = parser.parse_args()
    install_trl()
    for name in [args.shape] if args.shape else SHAPES:
        compare(name, args.model)


if __name__ == "__main__":
    main()
