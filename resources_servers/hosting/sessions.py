"""One environment instance per rollout: how it is made, run, leased and closed."""

import asyncio
import copy
import inspect
import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache, partial
from types import ModuleType, SimpleNamespace
from typing import Any, TypeVar, get_args, get_origin

from pydantic import BaseModel, ValidationError

from ng_core.background import Background
from ng_core.environment import Environment, EnvironmentConfig, ToolError
from ng_core.episode_state import EpisodeState
from ng_core.hooks import Hooks, is_reserved
from ng_core.jsontext import Json
from ng_core.leases import Leases
from ng_core.protocol.error_types import ErrorType
from ng_core.protocol.errors import MeshError, UsageError, describe_invalid, state_lost
from ng_core.protocol.rollout import Rollout
from ng_core.protocol.rows import OUTPUT_FIELDS
from ng_core.server.base import Context
from resources_servers.hosting.time_limits import StoppableCall, ends_within
from resources_servers.hosting.tools import SchemaTool, Tool, chosen_tools, tools_of

Result = TypeVar("Result")
logger = logging.getLogger(__name__)
_IMMUTABLE = (str, bytes, int, float, type(None), type, ModuleType)
_SECONDS_TO_STOP = 1


@dataclass(slots=True)
class Session:
    id: str
    environment: Environment[Any]
    is_set_up: bool = False
    # Once set, the rollout can't be scored, whatever its agent goes on to do.
    fault: MeshError | None = None
    # One thread for all of its `def` methods, because objects such as a SQLite connection are bound to theirs.
    thread: ThreadPoolExecutor | None = None
    # Those that `tools_for_rollout` has chosen.
    tools: dict[str, Tool | SchemaTool] | None = None
    # Whether its turns have been played in this session.
    is_opened: bool = False

    @property
    def episode(self) -> EpisodeState:
        return self.environment._rollmesh_episode

    async def invoke(self, method: Callable[[], Any]) -> Any:
        if inspect.iscoroutinefunction(method):
            return await method()
        self.thread = self.thread or ThreadPoolExecutor(1)
        result = await asyncio.get_running_loop().run_in_executor(self.thread, _blocking, method)
        return await result if inspect.isawaitable(result) else result

    async def invoke_within(self, seconds: float, name: str, method: Callable[[], Any]) -> Any:
        """An overrun raises ToolError."""
        stoppable = None if inspect.iscoroutinefunction(method) else StoppableCall(method, self.environment)
        call = asyncio.ensure_future(self.invoke(stoppable or method))
        try:
            if await ends_within(call, seconds, stoppable):
                return call.result()
            if stoppable is None:
                call.cancel()
            may_change_thread = stoppable is not None and not stoppable.stop()
            if not await ends_within(call, _SECONDS_TO_STOP, stoppable) and may_change_thread and self.thread:
                # Native code holds the thread, so later calls get another. With a connection there, they must wait.
                self.thread.shutdown(wait=False)
                self.thread = None
            raise ToolError(f"{name} ran past its time limit of {seconds:g} s, and was stopped")
        finally:
            if not call.cancel() and not call.cancelled():
                call.exception()  # What a stopped call raises is of no interest, and would be logged.


class Sessions:
    def __init__(self, environment: type[Environment[Any]], config: EnvironmentConfig, context: Context) -> None:
        self._type = environment
        self._config = config
        # Made at its first use, because most environments call no other server.
        self._mesh = cache(context.connect)
        self._task_type = _task_type(environment)
        self._state = _initial_state(environment)
        self.hooks = Hooks.of(environment)
        self.tools: dict[str, Tool | SchemaTool] = {**tools_of(environment)}
        self.shared: Any = None
        self.open = Leases[Session](config.session_lease)
        self._closing = Background()

    async def start(
        self, session_id: str, row: Json, *, tools_only: bool = False, episode: EpisodeState | None = None
    ) -> Session:
        try:
            task = self._task_type.model_validate(row) if self._task_type else SimpleNamespace(**row)
        except ValidationError as error:
            if not tools_only:
                message = f"the row is no valid task: {describe_invalid(error)}"
                raise MeshError(ErrorType.INVALID_TASK, message) from None
            # It is another environment's task, which the tools may well do without.
            task = SimpleNamespace(**row)
        await self.close(session_id)
        environment = self._type.__new__(self._type)
        vars(environment).update(copy.deepcopy(self._state) if self._state else ())
        environment.config = self._config
        environment.task = task
        environment.shared = self.shared
        environment._mesh = self._mesh
        environment._rollout = Rollout(session_id)
        environment._connections = {}
        environment._rollmesh_episode = episode or EpisodeState(lends_tools=tools_only)
        session = Session(session_id, environment)
        self.open.add(session_id, session)
        for method in ("__init__", "setup"):
            if getattr(self._type, method) is not getattr(Environment, method):
                await self.run(session, method, getattr(environment, method), bool)
        session.is_set_up = True
        if self.hooks.chooses_tools:
            choose = partial(chosen_tools, own=self.tools)
            session.tools = await self.run(session, "tools_for_rollout", environment.tools_for_rollout, choose)
        return session

    async def run(
        self,
        session: Session,
        method: str,
        call: Callable[[], Any],
        finish: Callable[[Any], Result],
        *,
        is_tool: bool = False,
    ) -> Result:
        """Make a call and pass the result through `finish`. Only a tool's ToolError is not a fault."""
        if session.fault:
            raise session.fault
        try:
            with self.open.in_use(session.id):
                async with asyncio.timeout(self._config.timeout) as deadline:
                    return finish(await session.invoke(call))
        except asyncio.CancelledError as error:
            if (task := asyncio.current_task()) and not task.cancelling():  # It is the environment's own.
                session.fault = MeshError(ErrorType.ENVIRONMENT_ERROR, f"{method} raised CancelledError")
                raise session.fault from error
            session.fault = state_lost(f"{method} was interrupted")
            raise
        except (Exception, SystemExit) as error:
            if isinstance(error, ToolError) and is_tool:
                raise
            if isinstance(error, MeshError):
                session.fault = error
                raise
            if deadline.expired():
                session.fault = MeshError(
                    ErrorType.TIMEOUT, f"{method} ran past its timeout of {self._config.timeout:g} s"
                )
            else:
                session.fault = MeshError(
                    ErrorType.ENVIRONMENT_ERROR, f"{method} raised {type(error).__name__}: {error}"
                )
            raise session.fault from error

    async def close(self, session_id: str) -> None:
        session = self.open.pop(session_id)
        closing = self._end(session) if session else None
        # After a fault it may have to wait, and the error should not.
        if session and closing and not session.fault:
            await asyncio.shield(closing)

    async def close_all(self) -> None:
        await asyncio.gather(*map(self.close, list(self.open)))
        await asyncio.gather(*self._closing.tasks)
        if self._mesh.cache_info().currsize:
            await self._mesh().aclose()

    async def expire_forever(self) -> None:
        await self.open.expire_forever(lambda _, session: self._end(session))

    def _end(self, session: Session) -> asyncio.Task[None] | None:
        """The task that releases what the session holds, if it holds anything."""
        if self._type.close is not Environment.close or session.environment._connections:
            return self._closing.start(self._release(session))
        if session.thread:
            session.thread.shutdown(wait=False)
        return None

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
        internal = name.startswith(("__", "_abc_")) or is_reserved(name) or hasattr(type(value), "__get__")
        is_marker = type(value) is object  # A copy would no longer be it.
        if internal or is_marker or name in shared or isinstance(value, _IMMUTABLE):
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
