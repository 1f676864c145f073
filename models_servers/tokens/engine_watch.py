"""Noticing a dead or frozen engine. Its calls are ended so that they go elsewhere, or it is killed if it is ours."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager

from models_servers.hosted.upstream import Endpoint, UpstreamError
from models_servers.tokens.engine_process import EngineProcess
from models_servers.tokens.engine_silence import LOOKS, SILENT_SECONDS, Silence
from ng_core.protocol.error_types import ErrorType

logger = logging.getLogger(__name__)
Question = Callable[[Endpoint], Awaitable[object]]


class _Asking:
    """One question at a time, which is left open for as long as its answer takes."""

    def __init__(self, question: Question | None, endpoint: Endpoint) -> None:
        self._question = question
        self._endpoint = endpoint
        self._task: asyncio.Task[bool] | None = None

    def ask(self) -> None:
        self._task = self._task or asyncio.create_task(self._is_answered())

    def take_answer(self) -> bool:
        task = self._task
        if task is None or not task.done():
            return False
        self._task = None
        return task.result()

    def cancel(self) -> None:
        if self._task:
            self._task.cancel()
        self._task = None

    async def _is_answered(self) -> bool:
        try:
            if self._question:
                await self._question(self._endpoint)
        except UpstreamError as error:
            # A router, or an engine that lacks the route, refuses at once. That is not silence.
            return error.type != ErrorType.UPSTREAM_UNAVAILABLE
        return True


class _Watched:
    def __init__(self, endpoint: Endpoint, ask_front_end: Question, ask_scheduler: Question | None) -> None:
        self.endpoint = endpoint
        self.front_end = _Asking(ask_front_end, endpoint)
        self.scheduler = _Asking(ask_scheduler, endpoint)
        self.silence = Silence()
        self.replies_seen = 0
        # Whether its scheduler has nothing to do that could take long.
        self.must_answer = False

    def start_afresh(self) -> None:
        self.front_end.cancel()
        self.scheduler.cancel()
        self.silence = Silence()
        self.must_answer = False


class EngineWatch:
    """It asks nothing while calls come back promptly."""

    def __init__(
        self,
        name: str,
        endpoints: Iterable[Endpoint],
        ask_front_end: Question,
        ask_scheduler: Question | None,
        timeout: float,
    ) -> None:
        """`timeout` is the longest that a scheduler's work may take."""
        self._name = name
        self._engines = {endpoint: _Watched(endpoint, ask_front_end, ask_scheduler) for endpoint in endpoints}
        self._timeout = timeout
        self._look_seconds = SILENT_SECONDS / LOOKS
        self._processes: Mapping[Endpoint, EngineProcess] = {}
        self._excuses = Counter[Endpoint]()

    @asynccontextmanager
    async def running(self, processes: Mapping[Endpoint, EngineProcess]) -> AsyncIterator[None]:
        self._processes = processes
        watching = asyncio.create_task(self._watch())
        try:
            yield
        finally:
            watching.cancel()
            for engine in self._engines.values():
                engine.start_afresh()

    def is_passed_over(self, endpoint: Endpoint) -> bool:
        silence = self._engines[endpoint].silence
        return silence.is_gone or silence.lags

    @contextmanager
    def excusing(self, endpoints: Iterable[Endpoint]) -> Iterator[None]:
        """Meanwhile their schedulers are not held against the others'."""
        excuses = Counter(endpoints)
        self._excuses += excuses
        try:
            yield
        finally:
            self._excuses -= excuses

    def require_answers(self) -> None:
        """A launched engine whose scheduler now stays silent is stuck, as in a broadcast that has lost a member."""
        for endpoint in self._processes:
            engine = self._engines[endpoint]
            engine.start_afresh()
            engine.must_answer = True
            # Now, so that the question is not queued behind the next load.
            engine.scheduler.ask()

    async def _watch(self) -> None:
        while True:
            engines = self._started()
            is_asking = any(map(self._is_in_doubt, engines))
            for engine in engines if is_asking else ():
                engine.replies_seen = engine.endpoint.replies
                engine.front_end.ask()
                engine.scheduler.ask()
            await asyncio.sleep(self._look_seconds)
            if is_asking:
                self._look_at([engine for engine in self._started() if engine in engines])

    def _started(self) -> list[_Watched]:
        """Those that are not starting again. Rollouts are kept from the others."""
        started = []
        for endpoint, engine in self._engines.items():
            process = self._processes.get(endpoint)
            if process is None or process.ready.is_set():
                started.append(engine)
            else:
                engine.start_afresh()
                endpoint.failed_at = time.monotonic()
        return started

    def _is_in_doubt(self, engine: _Watched) -> bool:
        is_awaited = bool(engine.endpoint.calls_older_than(self._look_seconds))
        return is_awaited or engine.must_answer or engine.silence != Silence()

    def _look_at(self, engines: list[_Watched]) -> None:
        answered = [engine for engine in engines if engine.scheduler.take_answer()]
        for engine in engines:
            endpoint = engine.endpoint
            was_passed_over = self.is_passed_over(endpoint)
            engine.front_end.take_answer()
            engine.silence.note(
                front_end_answered=endpoint.replies > engine.replies_seen,
                scheduler_answered=engine in answered,
                another_answered=bool(answered) and not self._excuses[endpoint],
            )
            engine.must_answer &= engine not in answered
            self._act_on(engine, was_passed_over)

    def _act_on(self, engine: _Watched, was_passed_over: bool) -> None:
        endpoint = engine.endpoint
        silence = engine.silence
        looks = silence.front_end if silence.is_gone else silence.scheduler
        part = "it" if silence.is_gone else "its scheduler"
        finding = f"{part} has not answered for {looks * self._look_seconds:.0f} s"
        process = self._processes.get(endpoint)
        if process and self._is_beyond_hope(engine):
            process.kill(finding)
        elif self.is_passed_over(endpoint):
            if not was_passed_over:
                logger.warning("%s at %s is passed over: %s", self._name, endpoint.url, finding)
            endpoint.failed_at = time.monotonic()
            endpoint.abandon_calls(self._look_seconds, finding)
        elif was_passed_over and not silence.scheduler:
            logger.info("%s at %s answers again", self._name, endpoint.url)
        elif silence.scheduler == LOOKS:
            logger.warning("%s at %s is busy or frozen, and is waited for: %s", self._name, endpoint.url, finding)

    def _is_beyond_hope(self, engine: _Watched) -> bool:
        silence = engine.silence
        is_overdue = engine.must_answer or silence.scheduler * self._look_seconds > self._timeout
        return silence.is_gone or (silence.scheduler >= LOOKS and is_overdue)
