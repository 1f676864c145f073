"""The process that runs reasoning-gym. It answers each line of JSON with another.

Some generators depend on the order of sets, on the global random generators or on the decimal context, and some
answers keep a scorer busy for ever. So the hash seed is fixed, and each entry and each score comes from a fork of this
process, which leaves no state behind and has limits that the kernel enforces.
"""

import dataclasses
import json
import os
import pickle
import random
import resource
import signal
import sys
import warnings
from collections.abc import Callable
from functools import lru_cache
from typing import Any, TypeVar, get_type_hints

import numpy
import reasoning_gym
from pydantic import TypeAdapter, ValidationError
from reasoning_gym.factory import DATASETS

from ng_core.jsontext import Json
from ng_core.protocol.error_types import ErrorType
from ng_core.protocol.errors import MeshError
from resources_servers.reasoning_gym.answers import spellings
from resources_servers.reasoning_gym.formulas import read_formula
from resources_servers.reasoning_gym.mended import score_answer
from resources_servers.reasoning_gym.pool import DATASET_SIZE

T = TypeVar("T")
_MAX_MEMORY = 4 << 30
# Out of CPU time, stack or memory. Any other death comes from outside.
_SELF_INFLICTED = (-signal.SIGPROF, -signal.SIGSEGV, -signal.SIGABRT)
# Only a stopped or starved fork reaches the wall deadline.
_WALL_SECONDS = 60
_WALL_FACTOR = 20


class ExhaustedError(Exception):
    """A fork ran out of CPU time or memory."""


def in_fork(work: Callable[[], T], cpu_seconds: float) -> T:
    """Return what `work` returns in a fork. It may raise a MeshError, which is raised here too."""
    reader, writer = os.pipe()
    if not (child := os.fork()):
        try:
            os.close(reader)
            signal.setitimer(signal.ITIMER_PROF, cpu_seconds)
            signal.setitimer(signal.ITIMER_REAL, _WALL_SECONDS + _WALL_FACTOR * cpu_seconds)
            try:
                outcome = pickle.dumps((work(), None))
            except MeshError as error:
                outcome = pickle.dumps((None, (error.type.value, error.message)))
            with open(writer, "wb") as pipe:
                pipe.write(outcome)
            os._exit(0)
        except BaseException as error:
            print(f"reasoning-gym raised {error!r}", file=sys.stderr, flush=True)
        finally:
            os._exit(1)
    os.close(writer)
    with open(reader, "rb") as received:
        outcome = received.read()
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if status in _SELF_INFLICTED:
        raise ExhaustedError
    if status:
        raise MeshError(ErrorType.GRADER_LOST, f"a process of reasoning-gym ended with status {status}; see the log")
    result: T
    result, failure = pickle.loads(outcome)
    if failure:
        raise MeshError(ErrorType(failure[0]), failure[1])
    return result


def seed_global_generators(seed: int) -> None:
    random.seed(seed)
    numpy.random.seed(seed)


def typed_options(task: str, options: Json) -> Json:
    """Check the options, and turn their JSON into the tuples, dates and classes that the task takes."""
    config_class = DATASETS[task][1]
    known = [field.name for field in dataclasses.fields(config_class) if field.name not in ("seed", "size")]
    types = get_type_hints(config_class)
    typed = {}
    for name, value in options.items():
        if name not in known:
            raise MeshError(ErrorType.INVALID_TASK, f"{task} has no option {name}; it has {', '.join(known) or 'none'}")
        try:
            typed[name] = TypeAdapter(types[name]).validate_python(value)
        except ValidationError as error:
            raise MeshError(ErrorType.INVALID_TASK, f"{task}'s option {name}: {error.errors()[0]['msg']}") from None
    return typed


@lru_cache(maxsize=128)
def dataset_of(task: str, options: str, seed: int, size: int) -> Any:
    typed = typed_options(task, json.loads(options))
    seed_global_generators(seed)
    try:
        return reasoning_gym.create_dataset(task, seed=seed, size=size, **typed)
    except Exception as error:
        raise MeshError(ErrorType.INVALID_TASK, f"{task} refuses the options {options}: {error}") from None


@lru_cache(maxsize=256)
def entry_of(task: str, options: str, seed: int, index: int, cpu_seconds: float) -> tuple[Any, Json]:
    """Return a dataset and its entry."""
    signal.setitimer(signal.ITIMER_PROF, cpu_seconds)
    try:
        dataset = dataset_of(task, options, seed, max(DATASET_SIZE, index + 1))
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
    which = f"{task} (seed {seed}, index {index})"

    def generate() -> Json:
        seed_global_generators(seed + index)
        try:
            entry: Json = dataset[index]
        except Exception as error:
            raise MeshError(ErrorType.UNREADABLE_GOLD, f"{which} can't be generated: {error!r}") from None
        # codeio hides the failure of its program, and makes up an empty input and output.
        if task == "codeio" and entry["metadata"]["input_data"] == entry["metadata"]["output_data"] == {}:
            raise MeshError(ErrorType.UNREADABLE_GOLD, f"{which} can't be generated: its program fails")
        return entry

    try:
        return dataset, in_fork(generate, cpu_seconds)
    except ExhaustedError:
        message = f"{which} can't be generated in {cpu_seconds:g} s of CPU time (generation_timeout)"
        raise MeshError(ErrorType.INVALID_TASK, message) from None


def best_score(task: str, dataset: Any, answer: str, entry: Json) -> Json:
    scores = []
    mistake = None
    for spelling in spellings(answer):
        try:
            score = score_answer(task, dataset, spelling, entry)
        except (ImportError, OSError):  # No answer causes these.
            raise
        except Exception as error:
            mistake = f"the scorer can't read it: {error!r}"[:200]
            continue
        if score >= 1:
            return {"score": 1.0, "mistake": None}
        scores.append(score if score > 0 else 0.0)
    return {"score": max(scores, default=0.0), "mistake": None if scores else mistake}


def reply_to(request: Json) -> Json:
    task = request["task"]
    options = json.dumps(request["options"])
    dataset, entry = entry_of(task, options, request["seed"], request["index"], request["generation_timeout"])
    reply = {"question": entry["question"], "reference": entry["answer"], "score": 0.0, "mistake": None}
    if request["answer"] is None:
        return reply
    try:
        return reply | in_fork(lambda: best_score(task, dataset, request["answer"], entry), request["grading_timeout"])
    except ExhaustedError:
        return reply | {"mistake": "scoring it takes too much time or memory"}


def main() -> None:
    for number in (signal.SIGPROF, signal.SIGALRM, signal.SIGINT, signal.SIGPIPE):
        signal.signal(number, signal.SIG_DFL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if sys.platform == "linux" and not 0 <= resource.getrlimit(resource.RLIMIT_AS)[0] <= _MAX_MEMORY:
        resource.setrlimit(resource.RLIMIT_AS, (_MAX_MEMORY, _MAX_MEMORY))
    warnings.simplefilter("ignore")
    # Some generators print, and the programs of codeio may write files.
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    os.chdir(sys.argv[1])
    # sympy's lazy imports load now, instead of in every fork.
    read_formula("sin(x)**2 + cos(x)**2 + x*exp(x)").diff().simplify()

    for line in sys.stdin:
        try:
            reply = reply_to(json.loads(line))
        except MeshError as error:
            reply = {"error": error.type.value, "message": error.message}
        print(json.dumps(reply), file=replies, flush=True)


if __name__ == "__main__":
    main()
