"""One environment instance per rollout: how it is made, run, leased and closed."""

import asyncio
import copy
import inspect
import logging
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, get_args, get_origin

from pydantic import BaseModel, ValidationError

from ng_core.environment import Environment, EnvironmentConfig, ToolError
from ng_core.errors import MeshError, UsageError, describe_invalid
from ng_core.jsontext import Json
from ng_core.wire import Body

logger = logging.getLogger(__name__)
# Threads start only as they are needed. A small pool would let one rollout's blocking tool stall the others.
_MAX_THREADS = 4096


@dataclass(slots=True)
class Session:
    environment: Environment[Any]
    last_used: float
    calls_running: int = 0
    # Once set, the rollout can't be scored, whatever its agent goes on to do.
    fault: MeshError | None = None


class Sessions:
    def __init__(self, environment: type[Environment[Any]], config: EnvironmentConfig) -> None:
        self._type, self._config = environment, config
        self.task_type = _task_type(environment)
        self.shared: Any = None
        self.open: dict[str, Session] = {}
        self._closing: set[asyncio.Task[None]] = set()
        self._threads = ThreadPoolExecutor(_MAX_THREADS)
        # `items: list[str] = []` on the class must not be one list for all rollouts.
        self._state = {
            name: value
            for name, value in inspect.getmembers(environment, lambda value: isinstance(value, _MUTABLE))
            if not name.startswith("__") and not hasattr(Environment, name) and not _is_class_var(environment, name)
        }

    async def start(self, session_id: str, row: Json) -> Session:
        try:
            task = self.task_type.model_validate(row)
        except ValidationError as error:
            message = f"the row is no valid task: {describe_invalid(error)}"
            raise MeshError("invalid_task", message, status=422) from None
        await self.close(session_id)
        environment = self._type.__new__(self._type)
        vars(environment).update(copy.deepcopy(self._state) if self._state else ())
        environment.config, environment.task, environment.shared = self._config, task, self.shared
        environment.__init__()  # type: ignore[misc]
        session = self.open[session_id] = Session(environment, time.monotonic())
        if self._type.setup is not Environment.setup:
            await self.run(session, "setup", {})
        return session

    async def run(self, session: Session, method: str, arguments: Json, finish: Callable[[Any], Any] = bool) -> Any:
        """Call the environment and pass the result through `finish`. Only a tool's ToolError is not a fault."""
        if session.fault:
            raise session.fault
        session.calls_running += 1
        try:
            async with asyncio.timeout(self._config.timeout) as deadline:
                return finish(await self._invoke(getattr(session.environment, method), arguments))
        except asyncio.CancelledError:
            session.fault = MeshError("state_lost", f"{method} was interrupted", status=410, retryable=True)
            raise
        except (Exception, SystemExit) as error:
            if isinstance(error, ToolError) and not hasattr(Environment, method):
                raise
            if isinstance(error, MeshError):
                session.fault = error
                raise
            if deadline.expired():
                session.fault = MeshError("timeout", f"{method} ran past its timeout of {self._config.timeout:g} s")
            else:
                session.fault = MeshError("environment_error", f"{method} raised {type(error).__name__}: {error}")
            raise session.fault from error
        finally:
            session.calls_running -= 1
            session.last_used = time.monotonic()

    async def close(self, session_id: str) -> None:
        session = self.open.pop(session_id, None)
        if session and self._type.close is not Environment.close:
            closing = asyncio.create_task(self._release(session))
            self._closing.add(closing)
            closing.add_done_callback(self._closing.discard)
            await asyncio.shield(closing)

    async def close_all(self) -> None:
        await asyncio.gather(*map(self.close, list(self.open)), *self._closing)

    async def expire_forever(self) -> None:
        lease = self._config.session_lease
        while True:
            await asyncio.sleep(lease / 4)
            cutoff = time.monotonic() - lease
            idle = [
                key for key, session in self.open.items() if session.last_used < cutoff and not session.calls_running
            ]
            await asyncio.gather(*map(self.close, idle))

    async def _release(self, session: Session) -> None:
        try:
            async with asyncio.timeout(self._config.timeout):
                await self._invoke(session.environment.close, {})
        except (Exception, SystemExit):
            logger.exception("close failed")

    async def _invoke(self, method: Callable[..., Any], arguments: Json) -> Any:
        if inspect.iscoroutinefunction(method):
            return await method(**arguments)
        result = await asyncio.get_running_loop().run_in_executor(self._threads, _blocking, method, arguments)
        return await result if inspect.isawaitable(result) else result


def _blocking(method: Callable[..., Any], arguments: Json) -> Any:
    try:
        return method(**arguments)
    except StopIteration as error:  # An asyncio future can't hold this one, and its waiter would hang.
        raise RuntimeError("StopIteration") from error


_MUTABLE = (list, dict, set, bytearray, deque, BaseModel)


def _is_class_var(environment: type, name: str) -> bool:
    return any("ClassVar" in str(inspect.get_annotations(base).get(name)) for base in environment.__mro__)


def _task_type(environment: type) -> type[BaseModel]:
    """The `Task` of `Environment[Task]`. Without one, the task has the row's columns as attributes."""
    for owner in environment.__mro__:
        for base in vars(owner).get("__orig_bases__", ()):
            if issubclass(get_origin(base) or object, Environment) and isinstance(task := get_args(base)[0], type):
                if issubclass(task, BaseModel):
                    return task
                if task is not Any:
                    raise UsageError(f"the task type {task.__name__} must be a pydantic BaseModel")
    return Body
