"""Makes the rows of a split."""

import hashlib
import itertools
import logging
import random
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future

from ng_core.jsontext import Json
from ng_core.protocol.error_types import ErrorType
from ng_core.protocol.errors import MeshError
from resources_servers.reasoning_gym.config import ReasoningGymConfig, Source
from resources_servers.reasoning_gym.pool import DATASET_SIZE, Scored, WorkerPool

logger = logging.getLogger(__name__)
_HELD_OUT_ONE_IN = 5
# After this many entries in a row without a new question for the split, a task is taken to have no more.
_PATIENCE = 200


def split_of(question: str) -> str:
    """The text alone decides, so no seed, size, option or mix can put a question into both splits."""
    digest = hashlib.sha256(question.encode(errors="replace")).digest()
    return "train" if int.from_bytes(digest) % _HELD_OUT_ONE_IN else "validation"


def generate_rows(pool: WorkerPool, config: ReasoningGymConfig, split: str) -> Iterator[Json]:
    """Yield the tasks in turns, so that every stretch of rows has them in proportion to their weights."""
    sources = config.sources()
    streams = [_distinct_rows(pool, source, f"{config.seed} {number}", split) for number, source in enumerate(sources)]
    if split == "train":
        # Repeating the questions of a small task keeps its weight.
        streams = [itertools.cycle(stream) for stream in streams]
    turns = [0] * len(sources)
    for _ in range(config.train_size if split == "train" else config.validation_size):
        due = min(range(len(sources)), key=lambda number: (turns[number] + 0.5) / sources[number].weight)
        turns[due] += 1
        if row := next(streams[due], None):
            yield {"prompt": f"{row['question'].rstrip()}\n\n{config.instruction}".rstrip(), **row}


def _distinct_rows(pool: WorkerPool, source: Source, stream_seed: str, split: str) -> Iterator[Json]:
    seen: set[str] = set()
    misses = 0
    last_error = ""
    for seed, index, entry in _entries(pool, source, stream_seed):
        if misses == _PATIENCE:
            break
        misses += 1
        try:
            question = entry.result().question
        except MeshError as error:
            if error.type != ErrorType.UNREADABLE_GOLD:
                raise
            last_error = f"; {error.message}"
            continue
        if question not in seen and split_of(question) == split:
            seen.add(question)
            misses = 0
            yield {"task": source.task, "options": source.options, "seed": seed, "index": index, "question": question}
    if not seen:
        message = f"{source.task} has no question for the {split} split with the options {source.options}"
        raise MeshError(ErrorType.BAD_CONFIG, message + last_error)
    logger.warning("%s gave only %d different questions for the %s split", source.task, len(seen), split)


def _entries(pool: WorkerPool, source: Source, stream_seed: str) -> Iterator[tuple[int, int, Future[Scored]]]:
    """Yield seeds and indices for ever, each with its entry. All the workers generate ahead."""
    # An entry's own seed is the sum of both, so neighbouring seeds would repeat each other's entries.
    seeds = random.Random(f"{stream_seed} {source.task}")
    ahead: deque[tuple[int, int, Future[Scored]]] = deque()
    while True:
        seed = seeds.randrange(2**31)
        for index in range(DATASET_SIZE):
            ahead.append((seed, index, pool.generate_soon(source.task, source.options, seed, index)))
            if len(ahead) == pool.size:
                yield ahead.popleft()
