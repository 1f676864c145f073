"""Environments in processes of their own. A process serves one rollout at a time, so its fault fails no other."""

import asyncio
import contextlib

import numpy

from ng_core.background import Background, together
from ng_core.jsontext import Json
from ng_core.protocol.arrays import Array, Arrays, Spaces, observation_in
from resources_servers.simulation.batch import Reset
from resources_servers.simulation.config import SimulatorConfig
from resources_servers.simulation.process import ProcessFailure, SimulatorProcess
from resources_servers.simulation.single import Stepped

_CLOSE_SECONDS = 2


class ProcessPool:
    def __init__(self, factory: str, config: SimulatorConfig, envs_per_process: int) -> None:
        """`factory` is `module:name` of what makes a `Batch` from the config. Only the processes import it."""
        self._factory = factory
        self.config = config
        self.envs_per_process = envs_per_process
        self._all: set[SimulatorProcess] = set()
        # The one that has waited longest comes first.
        self._idle: list[SimulatorProcess] = []
        self._ending = Background()

    async def describe(self) -> Spaces:
        process = self.take(1, None)
        # It may download the simulator's files, for which `startup_timeout` is the limit.
        spaces: Spaces = await process.call("describe", timeout=None)
        if self.envs_per_process == 1:
            self.give_back(process)
        else:
            await self._close(process)
        return spaces

    def new_session(self) -> "ProcessSession":
        return ProcessSession(self)

    def take(self, size: int, options: Json | None) -> SimulatorProcess:
        """It prefers one that last had these options, since other ones may mean another scene to load."""
        for process in [process for process in self._idle if not process.is_alive]:
            self.discard(process)
        if fitting := [process for process in self._idle if process.size == size]:
            process = max(fitting, key=lambda process: process.options == options)
            self._idle.remove(process)
        else:
            while self._idle and sum(process.size for process in self._all) + size > self.config.max_envs:
                self.discard(self._idle[0])
            self._all.add(process := SimulatorProcess(self._factory, self.config, size))
        process.options = options
        return process

    def give_back(self, process: SimulatorProcess) -> None:
        self._idle.append(process)

    def discard(self, process: SimulatorProcess) -> None:
        self._all.discard(process)
        if process in self._idle:
            self._idle.remove(process)
        process.kill()
        self._ending.start(process.end())

    async def close(self) -> None:
        await together(map(self._close, list(self._idle)))
        for process in list(self._all):
            self.discard(process)
        await asyncio.gather(*self._ending.tasks)

    async def _close(self, process: SimulatorProcess) -> None:
        with contextlib.suppress(ProcessFailure):
            await process.call("close", timeout=_CLOSE_SECONDS)
        self.discard(process)


class ProcessSession:
    def __init__(self, pool: ProcessPool) -> None:
        self._pool = pool
        self._timeout = pool.config.process_timeout
        # Each process, with how many of its environments take the next actions.
        self._running: dict[SimulatorProcess, int] = {}

    @property
    def running(self) -> int:
        return sum(self._running.values())

    async def reset(self, request: Reset) -> Arrays:
        shares = {}
        for first in range(0, request.num_envs, self._pool.envs_per_process):
            size = min(self._pool.envs_per_process, request.num_envs - first)
            process = self._pool.take(size, request.options)
            self._running[process] = size
            share = {"num_envs": size, "seed": request.seed + first, "video": request.video and first == 0}
            shares[process] = request.model_copy(update=share)
        replies = await together(process.call("reset", shares[process], timeout=self._timeout) for process in shares)
        arrays: Arrays = replies[0] | _joined([observation_in(reply) for reply in replies])
        if not all(numpy.array_equal(reply.get("instruction"), replies[0].get("instruction")) for reply in replies):
            arrays.pop("instruction", None)
        return arrays

    async def step(self, actions: Array) -> Arrays:
        active = [process for process, count in self._running.items() if count]
        shares = numpy.split(actions, numpy.cumsum([self._running[process] for process in active])[:-1])
        calls = zip(active, shares, strict=True)
        replies = await together(process.call("step", share, timeout=self._timeout) for process, share in calls)
        going_on = []
        last = []
        for process, reply in zip(active, replies, strict=True):
            self._running[process] = count = len(reply.get("state", ())) - int(reply["truncated"].sum())
            if seen := observation_in(reply):
                going_on.append({name: array[:count] for name, array in seen.items()})
                last.append({name: array[count:] for name, array in seen.items()})
        outcomes = [{name: reply[name] for name in Stepped._fields} for reply in replies]
        # Only the first can have frames.
        first: Arrays = replies[0]
        return first | _joined(outcomes) | _joined(going_on + last)

    def give_back(self) -> None:
        for process in self._running:
            self._pool.give_back(process)
        self._running = {}

    def discard(self) -> None:
        for process in self._running:
            self._pool.discard(process)
        self._running = {}


def _joined(parts: list[Arrays]) -> Arrays:
    return {name: numpy.concatenate([part[name] for part in parts]) for name in (parts[0] if parts else ())}
