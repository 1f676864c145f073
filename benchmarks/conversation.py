"""A 12-turn conversation of about 2,000 tokens on the embedded engine, beside an earlier commit of Rollmesh.

Both are asked through HTTP under a rollout's URL, as an agent asks, and reply greedily. Each round has other messages,
so that nothing is remembered from the last.
"""

import argparse
import itertools
import json
import random
import subprocess
import tarfile
import time
import urllib.request
from dataclasses import dataclass
from io import BytesIO
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.model_server import model_server
from benchmarks.products import CACHE

# The last commit whose engine read the whole conversation again at each turn.
BASELINE = "1860633"
TURNS = 12
PLACES = ["Oslo", "Lima", "Cairo", "Paris", "Quito", "Hanoi", "Perth", "Accra"]
SKIES = ["clear", "cloudy", "foggy", "stormy"]


@dataclass(frozen=True)
class Turn:
    seconds: float
    prompt_tokens: int
    cached_tokens: int
    reply_tokens: int


def call(url: str, body: dict[str, Any], method: str = "POST") -> Any:
    request = urllib.request.Request(
        url, json.dumps(body).encode(), {"Content-Type": "application/json"}, method=method
    )
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=600) as reply:
        return json.load(reply)


def report(chance: random.Random) -> str:
    """What a tool might hand back: about 140 tokens."""
    lines = (
        f"{place} is {chance.choice(SKIES)} at {chance.randint(10, 39)} degrees today, with a little wind."
        for place in PLACES
    )
    return f"Report {chance.randint(1000, 9999)}. {' '.join(lines)} Describe the weather."


def converse(url: str, number: int, limit: int, turns: int = TURNS) -> list[Turn]:
    base = url + call(f"{url}/rollouts/round{number}", {}, "PUT")["path"]
    chance, messages, done = random.Random(number), [], []
    for _ in range(turns):
        messages.append({"role": "user", "content": report(chance)})
        started = time.perf_counter()
        reply = call(f"{base}/v1/chat/completions", {"messages": messages, "max_tokens": limit, "temperature": 0})
        usage = reply["usage"]
        cached = usage.get("prompt_tokens_details", {}).get("cached_tokens", 0)
        done.append(Turn(time.perf_counter() - started, usage["prompt_tokens"], cached, usage["completion_tokens"]))
        messages.append(reply["choices"][0]["message"])
    return done


def source_at(commit: str) -> Path:
    folder = CACHE / f"rollmesh-{commit}"
    if not folder.exists():
        archive = subprocess.check_output(["git", "archive", commit], cwd=Path(__file__).parent.parent)
        with tarfile.open(fileobj=BytesIO(archive)) as files:
            files.extractall(folder, filter="data")
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.conversation", description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--baseline", default=BASELINE, help="the commit to compare with (%(default)s)")
    parser.add_argument("--limit", type=int, default=16, help="most tokens in a reply (%(default)s)")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    with model_server(args.model, source_at(args.baseline)) as earlier, model_server(args.model) as ours:
        sides = {args.baseline: earlier, "Rollmesh": ours}
        seconds: dict[str, list[float]] = {name: [] for name in sides}
        for url in sides.values():
            converse(url, args.rounds, args.limit, turns=1)  # Only to warm up.
        for number in range(args.rounds):
            for name, url in sides.items():
                turns = converse(url, number, args.limit)
                seconds[name].append(sum(turn.seconds for turn in turns))
                length = turns[-1].prompt_tokens + turns[-1].reply_tokens
                ends = f"first turn {turns[0].seconds:.2f} s, last {turns[-1].seconds:.2f} s"
                print(f"{name:9} {seconds[name][-1]:5.1f} s for {length} tokens; {ends}", flush=True)
    shares = " ".join(f"{turn.cached_tokens / turn.prompt_tokens:.0%}" for turn in turns)
    pairs = list(itertools.pairwise(turns))
    again = sum(before.prompt_tokens + before.reply_tokens - turn.cached_tokens for before, turn in pairs)
    print(f"Share of each turn's prompt that was cached: {shares}; {again} earlier tokens were read in later turns")
    theirs, ours_seconds = map(median, seconds.values())
    print(f"Medians: {ours_seconds:.1f} s against {theirs:.1f} s, {theirs / ours_seconds:.2f} times faster")


if __name__ == "__main__":
    main()
