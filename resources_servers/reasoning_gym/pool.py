"""The server's side of the processes that run reasoning-gym. Its calls block, and any thread may make them."""

import json
import os
import queue
import signal
import subprocess
import sys
import tempfile
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass

from ng_core.jsontext import Json
from ng_core.protocol.error_types import ErrorType
from ng_core.protocol.errors import MeshError, UsageError
from resources_servers.reasoning_gym.audited import VERSION
from resources_servers.reasoning_gym.config import ReasoningGymConfig, installed_version

# The library's default. The entries of acre depend on their dataset's size.
DATASET_SIZE = 500
_COMMAND = (sys.executable, "-P", "-m", "resources_servers.reasoning_gym.worker")
_VARIABLES = {"PYTHONHASHSEED": "0", "OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1", "MPLBACKEND": "Agg"}


@dataclass(frozen=True)
class Scored:
    question: str
    # A few tasks have none, and check the answer by playing it.
    reference: str | None
    score: float
    # Why the scorer gave no score of its own.
    mistake: str | None


class _Worker:
    """One place in the pool. Its process starts when it is needed, and again after it has died."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._process: subprocess.Popen[bytes] | None = None

    def ask(self, request: Json) -> Json:
        if self._process is None or self._process.poll() is not None:
            self.close()
            self._process = subprocess.Popen(
                [*_COMMAND, self._folder], stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=os.environ | _VARIABLES
            )
        process = self._process
        assert process.stdin and process.stdout
        with suppress(BrokenPipeError):  # The read below finds the cause.
            process.stdin.write(json.dumps(request).encode() + b"\n")
            process.stdin.flush()
        if line := process.stdout.readline():
            reply: Json = json.loads(line)
            return reply
        if (status := process.wait()) == -signal.SIGPROF:
            raise MeshError(ErrorType.INVALID_TASK, f"{request['task']} can't be set up within generation_timeout")
        raise MeshError(ErrorType.GRADER_LOST, f"a process of reasoning-gym ended with status {status}; see the log")

    def close(self) -> None:
        if self._process:
            # Leaving the block closes the pipes and waits.
            with suppress(BrokenPipeError), self._process:
                self._process.kill()


class WorkerPool:
    """Up to `num_processes` workers."""

    def __init__(self, config: ReasoningGymConfig) -> None:
        if (installed := installed_version()) != VERSION:
            message = f"only the scorers of reasoning-gym {VERSION} are audited, and {installed or 'none'} is installed"
            raise MeshError(ErrorType.BAD_CONFIG, f"{message}: pip install reasoning-gym=={VERSION}")
        self._limits = {"grading_timeout": config.grading_timeout, "generation_timeout": config.generation_timeout}
        self._folder = tempfile.TemporaryDirectory(prefix="reasoning_gym_")
        self.size = config.num_processes
        self._threads = ThreadPoolExecutor(self.size)
        self._workers = [_Worker(self._folder.name) for _ in range(self.size)]
        # Last in, first out: more processes start only when the running ones are busy.
        self._idle: queue.LifoQueue[_Worker] = queue.LifoQueue()
        for worker in self._workers:
            self._idle.put(worker)

    def score(self, task: str, options: Json, seed: int, index: int, answer: str | None = None) -> Scored:
        """Generate an entry, and score the answer if there is one."""
        request = {"task": task, "options": options, "seed": seed, "index": index, "answer": answer}
        worker = self._idle.get()
        try:
            reply = worker.ask(request | self._limits)
        finally:
            self._idle.put(worker)
        if "error" in reply:
            raise MeshError(ErrorType(reply["error"]), reply["message"])
        return Scored(**reply)

    def generate_soon(self, task: str, options: Json, seed: int, index: int) -> Future[Scored]:
        return self._threads.submit(self.score, task, options, seed, index)

    def check_options(self, task: str, options: Json) -> None:
        """Raise an error if the task does not take these options."""
        try:
            self.score(task, options, seed=0, index=0)
        except MeshError as error:
            if error.type == ErrorType.INVALID_TASK:
                raise UsageError(error.message) from None
            if error.type != ErrorType.UNREADABLE_GOLD:  # That says nothing of the other entries.
                raise

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)
        for worker in self._workers:
            worker.close()
        self._folder.cleanup()
