"""`rollmesh.start`: servers that stay up between calls, so that a model is loaded once."""

import atexit
import contextlib
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, Self

from ng_core.client.mesh import Mesh
from ng_core.config.load import MeshConfig
from ng_core.config.settings import CollectSettings, Settings
from ng_core.datasets.options import DatasetOptions
from ng_core.environment import Verdict
from ng_core.jsontext import Json, dumps
from ng_core.protocol.errors import UsageError, did_you_mean
from ng_core.protocol.responses import Response
from ng_core.protocol.rows import check_score
from rollmesh.api.arguments import Arguments, EnvironmentArgument, ModelArgument, PathName, log_warnings
from rollmesh.api.evaluating import run_collection
from rollmesh.api.events import EventDisplay, Listener, listener_for
from rollmesh.api.failures import without_secrets
from rollmesh.api.loading import Evaluation
from rollmesh.api.loop_thread import LoopThread
from rollmesh.api.tasks import Task, TasksArgument, row_of
from rollmesh.collect.collector import collect_on
from rollmesh.launch.whole_mesh import launcher_of_all
from rollmesh.used_settings import COLLECTING, LAUNCHING, names_in

_OF_ONE_EVALUATION = names_in([CollectSettings, DatasetOptions, "output_dir"])


def start(
    *,
    environment: EnvironmentArgument | None = None,
    model: ModelArgument | None = None,
    config_paths: Sequence[PathName] | PathName = (),
    overrides: Mapping[str, Any] | None = None,
    progress: bool | Listener = False,
    **settings: Any,
) -> "RunningMesh":
    """Start every server, and return once all are ready. They run until `stop()`, or the end of a `with` block.

    The arguments are those of `evaluate`, and the settings are those with which `ng_run` launches servers.
    """
    arguments = Arguments.of_servers(environment, model).plus({"config_paths": config_paths}, overrides, settings)
    config = arguments.load("start", LAUNCHING)
    log_warnings(config)
    return RunningMesh(arguments, config, listener_for(progress))


class RunningMesh:
    """These are the servers that `rollmesh.start` has started."""

    def __init__(self, arguments: Arguments, config: MeshConfig, listener: Listener) -> None:
        self._arguments = arguments
        self._config = config
        self._display = EventDisplay(config.scrub, listener_for(False))
        log_dir = config.settings.output_dir.absolute() / "logs"
        self._launcher = launcher_of_all(config, self._display, log_dir)
        self._held = contextlib.AsyncExitStack()
        self._thread = LoopThread()
        self._is_stopped = False
        atexit.register(self.stop)
        try:
            with without_secrets(self._launcher.scrub):
                self._thread.run(self._start, listener)
        except BaseException:
            self.stop()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def __repr__(self) -> str:
        return f"<RunningMesh{' (stopped)' if self._is_stopped else ''}: {', '.join(self._config.servers)}>"

    def url(self, key: str, replica: int = 0) -> str:
        """Return the address of the server with this key."""
        self._refuse_unless_running(key)
        replicas = self._client.book[key]
        if not 0 <= replica < len(replicas):
            raise UsageError(f"'{key}' has {len(replicas)} replicas, counted from 0")
        return str(replicas[replica].url)

    def evaluate(
        self, *, tasks: TasksArgument | None = None, progress: bool | Listener = False, **settings: Any
    ) -> Evaluation:
        """Do as `rollmesh.evaluate` does, on these servers. It resumes only an output that this call names."""
        self._refuse_unless_running()
        for name in sorted(settings.keys() - _OF_ONE_EVALUATION):
            hint = did_you_mean(name, _OF_ONE_EVALUATION)
            raise UsageError(f"{name} is no setting of an evaluation, and running servers can't be changed{hint}")
        arguments = self._arguments.choosing_its_agent().plus(settings)
        loaded = arguments.load("evaluate", COLLECTING, may_attach=True)
        # The run's record must describe the servers as they were started, whatever their files say by now.
        as_started = {key: self._config.public[key] for key in self._config.servers}
        blocks = {key: node for key, node in self._config.tree.members.items() if key not in Settings.model_fields}
        config = dataclasses.replace(
            loaded,
            servers=self._config.servers,
            public=loaded.public | as_started,
            tree=dataclasses.replace(loaded.tree, value=loaded.tree.members | blocks),
            scrub=self._launcher.scrub,
        )
        return run_collection(self._thread, self._collect, config, tasks, settings, progress)

    def verify(self, key: str, task: Task, reply: str | Response | Mapping[str, Any]) -> Verdict:
        """Have a resources server score a reply to a task. The reply is text, or a rollout's whole `response`."""
        self._refuse_unless_running(key)
        if self._config.servers[key].kind != "resources_servers":
            raise UsageError(f"'{key}' is no resources server, so it has no verifier")
        settings = self._config.settings
        request = row_of(task, settings, settings.max_nesting) | {"response": _response_of(reply)}
        with without_secrets(self._launcher.scrub):
            scored: Json = self._thread.run(
                lambda _: self._launcher.during(self._client.call_json(key, "/verify", dumps(request)))
            )
            check_score(scored, key, request)
        # The server's reply repeats the request.
        added = {name: value for name, value in scored.items() if name not in request or request[name] != value}
        return Verdict.model_validate(added)

    def stop(self) -> None:
        """Stop the servers, and wait until their processes have ended."""
        if self._is_stopped:
            return
        self._is_stopped = True
        atexit.unregister(self.stop)
        with self._thread:
            self._thread.run(lambda _: self._held.aclose())

    async def _start(self, emit: Listener) -> None:
        self._display.emit = emit
        try:
            await self._held.enter_async_context(self._launcher)
            self._client = Mesh(self._launcher.directory(*self._config.servers))
            self._held.push_async_callback(self._client.aclose)
            await self._launcher.until_ready()
        finally:
            self._display.emit = listener_for(False)

    async def _collect(self, config: MeshConfig, display: EventDisplay) -> bool:
        self._display.emit = display.emit
        try:
            return await collect_on(self._launcher, config, display)
        finally:
            # Between calls nobody takes events, and the servers' lines go only to their log files.
            self._display.emit = listener_for(False)

    def _refuse_unless_running(self, key: str | None = None) -> None:
        if self._is_stopped:
            raise UsageError("this mesh has been stopped; start another with rollmesh.start")
        if key is not None and key not in self._config.servers:
            raise UsageError(f"there is no server '{key}'{did_you_mean(key, self._config.servers)}")


def _response_of(reply: str | Response | Mapping[str, Any]) -> Json:
    if isinstance(reply, str):
        content = [{"type": "output_text", "text": reply, "annotations": []}]
        return {"status": "completed", "output": [{"type": "message", "role": "assistant", "content": content}]}
    if isinstance(reply, Response):
        return reply.model_dump(exclude_unset=True)
    if not isinstance(reply, Mapping):
        raise UsageError(f"reply must be text or a response, but is a {type(reply).__name__}")
    return dict(reply)
