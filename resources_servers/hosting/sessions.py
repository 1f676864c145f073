"""One environment instance per rollout: how it is made, run, leased and closed."""

import asyncio
import copy
import inspect
import logging
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from types import ModuleType, SimpleNamespace
from typing import Any, get_args, get_origin

from pydantic import BaseModel, ValidationError

from ng_core.background import Background
from ng_core.environment import Environment, EnvironmentConfig, ToolError
from ng_core.jsontext import Json
from ng_core.protocol.errors import MeshError, UsageError, describe_invalid, state_lost
from ng_core.protocol.rollout import Rollout
from ng_core.protocol.wire import OUTPUT_FIELDS, REQUEST_LEFT_OUT
from ng_core.server.base import Context

logger = logging.getLogger(__name__)
_IMMUTABLE = (str, bytes, int, float, type(None), type, ModuleType)


@dataclass(slots=True)
class Session:
    environment: Environment[Any]
    last_used: float
    calls_running: int = 0
    is_set_up: bool = False
    # Once set, the rollout can't be scored, whatever its agent goes on to do.
    fault: MeshError | None = None
    # One thread for all of its `def` methods, because objects such as a SQLite connection are bound to theirs.
    thread: ThreadPoolExecutor | None = None

    async def invoke(self, method: Callable[[], Any]) -> Any:
        if inspect.iscoroutinefunction(method):
            return await method()
        self.thread = self.thread or ThreadPoolExecutor(1)
        result = await asyncio.get_running_loop().run_in_executor(self.thread, _blocking, method)
        return await result if inspect.isawaitable(result) else result


class Sessions:
    def __init__(self, environment: type[Environment[Any]], config: EnvironmentConfig, context: Context) -> None:
        self._type, self._config = environment, config
        # Made at its first use, because most environments call no other server.
        self._mesh = cache(context.connect)
        self._task_type = _task_type(environment)
        self.reads_request = _may_read_request(self._task_type)
        self._state = _initial_state(environment)
        self.shared: Any = None
        self.open: dict[str, Session] = {}
        self._closing = Background()

    async def start(self, session_id: str, row: Json, *, tools_only: bool = False) -> Session:
        if self.reads_request and REQUEST_LEFT_OUT.items() <= row.items():
            message = "the task needs the row's request, which it did not when the agent asked for /tools"
            raise MeshError("request_needed", message, status=410, retryable=True)
        try:
            task = self._task_type.model_validate(row) if self._task_type else SimpleNamespace(**row)
        except ValidationError as error:
            if not tools_only:
                message = f"the row is no valid task: {describe_invalid(error)}"
                raise MeshError("invalid_task", message, status=422) from None
            # It is another environment's task, which the tools may well do without.
            task = SimpleNamespace(**row)
        await self.close(session_id)
        environment = self._type.__new__(self._type)
        vars(environment).update(copy.deepcopy(self._state) if self._state else ())
        environment.config, environment.task, environment.shared = self._config, task, self.shared
        environment._mesh, environment._rollout, environment._connections = self._mesh, Rollout(session_id), {}
        session = self.open[session_id] = Session(environment, time.monotonic())
        for method in ("__init__", "setup"):
            if getattr(self._type, method) is not getattr(Environment, method):
                await self.run(session, method, getattr(environment, method), bool)
        session.is_set_up = True
        return session

    async def run(self, session: Session, method: str, call: Callable[[], Any], finish: Callable[[Any], Any]) -> Any:
        """Make a call and pass the result through `finish`. Only a tool's ToolError is not a fault."""
        if session.fault:
            raise session.fault
        session.calls_running += 1
        try:
            async with asyncio.timeout(self._config.timeout) as deadline:
                return finish(await session.invoke(call))
        except asyncio.CancelledError as error:
            if (task := asyncio.current_task()) and not task.cancelling():  # It is the environment's own.
                session.fault = MeshError("environment_error", f"{method} raised CancelledError")
                raise session.fault from error
            session.fault = state_lost(f"{method} was interrupted")
            raise
        except (Exception, SystemExit) as error:
            if isinstance(error, ToolError) and method not in ("__init__", "setup", "verify"):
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
        if session and (self._type.close is not Environment.close or session.environment._connections):
            closing = self._closing.start(self._release(session))
            if not session.fault:  # After a fault it may have to wait, and the error should not.
                await asyncio.shield(closing)
        elif session and session.thread:
            session.thread.shutdown(wait=False)

    async def close_all(self) -> None:
        await asyncio.gather(*map(self.close, list(self.open)))
        await asyncio.gather(*self._closing.tasks)
        if self._mesh.cache_info().currsize:
            await self._mesh().aclose()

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
        if session.thread:
            # A call that overran may still acquire something. One that never ends may need `close` to end it.
            try:
                await asyncio.wait_for(session.invoke(lambda: None), self._config.timeout)
            except TimeoutError:
                session.thread = None
        try:
            await asyncio.wait_for(session.invoke(session.environment.close), self._config.timeout)
        except (Exception, SystemExit):
            # After a failed setup it mostly misses what that should have made.
            logger.log(logging.ERROR if session.is_set_up else logging.DEBUG, "close failed", exc_info=True)
        for connection in session.environment._connections.values():
            await connection.aclose()
        if session.thread:
            session.thread.shutdown(wait=False)


def _blocking(method: Callable[[], Any]) -> Any:
    try:
        return method()
    except StopIteration as error:  # An asyncio future can't hold this one, and its waiter would hang.
        raise RuntimeError("StopIteration") from error


def _initial_state(environment: type) -> Json:
    """The class's data attributes. `items: list[str] = []` must not be one list for all rollouts."""
    state: Json = {}
    shared = set()
    for base in reversed(environment.__mro__):
        state |= vars(base)
        shared |= {name for name, hint in inspect.get_annotations(base).items() if "ClassVar" in str(hint)}
    for name, value in list(state.items()):
        internal = name.startswith(("__", "_abc_")) or hasattr(Environment, name) or hasattr(type(value), "__get__")
        if internal or name in shared or isinstance(value, _IMMUTABLE):
            del state[name]
            continue
        try:
            copy.deepcopy(value)
        except Exception as error:
            fix = "annotate it with ClassVar to share it, or make it in setup()"
            raise UsageError(
                f"{environment.__name__}.{name} can't be copied for each rollout ({error}); {fix}"
            ) from None
    return state


def _task_type(environment: type) -> type[BaseModel] | None:
    """The `Task` of `Environment[Task]`. Without one, the task has the row's columns as attributes."""
    for base in (base for owner in environment.__mro__ for base in vars(owner).get("__orig_bases__", ())):
        task = get_args(base)[0] if issubclass(get_origin(base) or object, Environment) else Any
        if isinstance(task, type) and task is not Any:
            if not issubclass(task, BaseModel):
                raise UsageError(f"the task type {task.__name__} must be a pydantic BaseModel")
            if taken := {field.alias or name for name, field in task.model_fields.items()} & OUTPUT_FIELDS:
                raise UsageError(f"'{min(taken)}' is an output field, so a task gets that column as input_{min(taken)}")
            return task
    return None


def _may_read_request(task: type[BaseModel] | None) -> bool:
    """Whether a task could depend on the row's `responses_create_params`, which is most of a row."""
    # Until it is built, a field whose type is defined further down does not show its alias.
    if task is None or task.model_rebuild(raise_errors=False) is False:
        return True
    hooks = task.__pydantic_decorators__
    own = {name for base in task.__mro__ if base not in BaseModel.__mro__ for name in vars(base)}
    return bool(
        task.model_config.get("extra") not in (None, "ignore")
        or task.model_config.get("alias_generator")
        or hooks.model_validators
        or hooks.root_validators
        or own & {"__init__", "model_validate", "__get_pydantic_core_schema__"}
        or task.model_fields.keys() & {"responses_create_params", "root"}
        or any(field.validation_alias for field in task.model_fields.values())
    )
