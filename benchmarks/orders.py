"""What each token of a step costs on its way to the ranks, before any of them computes."""

import random
import time
from collections.abc import Callable

from trainer_server.backends.common.packing import packs
from trainer_server.data.batching import TrainingSample
from trainer_server.distributed import orders

GROUPS = 8
GROUP_SIZE = 8
PROMPT_TOKENS = 500
REPLY_TOKENS = 3500


def samples_of_a_step() -> list[TrainingSample]:
    chance = random.Random(0)
    positions = list(range(PROMPT_TOKENS, PROMPT_TOKENS + REPLY_TOKENS))
    samples = []
    for group in range(GROUPS):
        prompt = chance.choices(range(150_000), k=PROMPT_TOKENS)
        for _ in range(GROUP_SIZE):
            ids = prompt + chance.choices(range(150_000), k=REPLY_TOKENS)
            logprobs = [-chance.expovariate(1) for _ in positions]
            advantages = [chance.gauss(0, 1)] * REPLY_TOKENS
            samples.append(TrainingSample(group, ids, positions, logprobs, [1.0] * REPLY_TOKENS, advantages))
    return samples


def cpu_seconds(work: Callable[[], object]) -> float:
    """Return the least of five."""
    times = []
    for _ in range(5):
        started = time.process_time()
        work()
        times.append(time.process_time() - started)
    return min(times)


def main() -> None:
    samples = samples_of_a_step()
    tokens = sum(len(sample.ids) for sample in samples)
    arguments = ([samples], 1e-6, 0)
    message = orders.encode("update", arguments)
    print(f"{len(message) / tokens:.0f} bytes a token")
    parts: dict[str, Callable[[], object]] = {
        "The trainer writes the order": lambda: orders.encode("update", arguments),
        "A rank reads it": lambda: orders.decode(message),
        "A rank packs the samples": lambda: list(packs(samples, 16384)),
    }
    for name, work in parts.items():
        print(f"{name}: {1e6 * cpu_seconds(work) / tokens:.2f} µs a token")


if __name__ == "__main__":
    main()
