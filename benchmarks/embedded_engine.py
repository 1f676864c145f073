"""The embedded engine, through HTTP, beside one batched `model.generate`: 8 prompts x 8 samples.

Both sample at temperature 1 until the end token or the limit, and only tokens up to the end token count.
"""

import argparse
import asyncio
import time
from statistics import median
from typing import Any

import aiohttp
import torch
import transformers

from benchmarks.model_server import model_server
from ng_core.modeling.language_model import load_language_model
from ng_core.modeling.source import ModelSource

SAMPLES = 8
PROMPTS = [
    "What is the capital of France?",
    "What is 7 plus 5? Answer briefly.",
    "Name one fruit.",
    "Say hello in one sentence.",
    "Give three tips for sleeping well.",
    "Explain why the sky is blue.",
    "Write a short poem about rain.",
    "Mia has 2 apples and picks 3 more. How many does she have? Show your work.",
]


def conversation(prompt: str, number: int) -> list[dict[str, str]]:
    # A new prompt in every round, so that no prefill is remembered from the last.
    return [{"role": "user", "content": f"Round {number}. {prompt}"}]


def with_generate(model: Any, tokenizer: Any, number: int, limit: int) -> list[int]:
    batch = [conversation(prompt, number) for prompt in PROMPTS for _ in range(SAMPLES)]
    inputs = tokenizer.apply_chat_template(batch, add_generation_prompt=True, padding=True, return_tensors="pt")
    sampling = {"do_sample": True, "temperature": 1.0, "top_k": 0, "top_p": 1.0, "max_new_tokens": limit}
    replies = model.generate(**inputs.to(model.device), **sampling)[:, inputs["input_ids"].shape[1] :].tolist()
    end = tokenizer.eos_token_id
    return [reply.index(end) + 1 if end in reply else len(reply) for reply in replies]


async def with_rollmesh(url: str, number: int, limit: int) -> list[int]:
    async def ask(prompt: str) -> int:
        body = {"messages": conversation(prompt, number), "max_tokens": limit}
        async with session.post(f"{url}/v1/chat/completions", json=body, raise_for_status=True) as reply:
            return int((await reply.json())["usage"]["completion_tokens"])

    async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=3600)) as session:
        return await asyncio.gather(*(ask(prompt) for prompt in PROMPTS for _ in range(SAMPLES)))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.embedded_engine", description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--limit", type=int, default=96, help="most tokens in a reply (%(default)s)")
    parser.add_argument("--rounds", type=int, default=3, help="rounds that count (%(default)s)")
    args = parser.parse_args()
    torch.manual_seed(0)
    model = load_language_model(ModelSource(args.model), "auto", "auto")
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model, padding_side="left")
    with model_server(args.model) as url:
        sides = {
            "model.generate": lambda number, limit: with_generate(model, tokenizer, number, limit),
            "Rollmesh": lambda number, limit: asyncio.run(with_rollmesh(url, number, limit)),
        }
        rates: dict[str, list[float]] = {name: [] for name in sides}
        for number in range(args.rounds + 1):
            for name, side in sides.items():
                started = time.perf_counter()
                lengths = side(number, args.limit if number else 4)
                if number:  # The first round only warms up.
                    rates[name].append(sum(lengths) / (time.perf_counter() - started))
                    spread = (
                        f"replies of {min(lengths)} to {max(lengths)} tokens, mean {sum(lengths) / len(lengths):.0f}"
                    )
                    print(f"{name:15} {rates[name][-1]:7.1f} tokens/s; {spread}")
    theirs, ours = map(median, rates.values())
    print(f"Medians on {model.device}: {ours:.1f} against {theirs:.1f} tokens/s, {ours / theirs:.2f} times")


if __name__ == "__main__":
    main()
