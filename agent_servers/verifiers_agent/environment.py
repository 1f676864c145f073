"""Loads an environment of verifiers, gives each of its seats a model, and plays its episodes."""

import copy
import importlib.metadata
import os
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from verifiers.v1.clients import EvalClientConfig, ModelContext
from verifiers.v1.configs.agent import agent_config_fields
from verifiers.v1.runtimes import SubprocessConfig
from verifiers.v1.utils import loaders

from agent_servers.catalogue import Tasks
from agent_servers.verifiers_agent import harness
from agent_servers.verifiers_agent.config import JUDGE, VerifiersConfig
from agent_servers.verifiers_agent.confinement import (
    LOCAL_RUNTIMES,
    NO_KEY,
    FilesOnly,
    Playing,
    confine,
    playing,
    refuse,
)
from agent_servers.verifiers_agent.rewards import read_episode
from ng_core.jsontext import Json
from ng_core.protocol.error_types import ErrorType
from ng_core.protocol.errors import MeshError, UsageError, describe_invalid, did_you_mean

# The confinement relies on this release's internals.
_RELEASE = "0.4."
_IN_PROCESS = "rollmesh_null"
_ENDLESS_TASKS = 1000


class LoadedEnvironment:
    def __init__(self, config: VerifiersConfig) -> None:
        self._env = loaders.load_environment(_env_config(config))
        self._seats = list(agent_config_fields(self._env.config))
        self._policy_seats = [seat for seat in self._seats if seat not in config.other_models]
        if not self._policy_seats:
            raise UsageError("other_models leaves no seat for the policy")
        taskset = self._env.taskset
        if config.max_tasks or not taskset.bounded:
            taskset = taskset.take(config.max_tasks or _ENDLESS_TASKS)
        self.tasks = Tasks()
        for task in taskset:
            data = task.data
            content = data.model_dump(mode="json", exclude={"idx", "id", "name"})
            self.tasks.add(task, content, str(data.name or data.id or data.idx), data.prompt_text)
        own_setup = self._env.setup

        async def setup(agents: Any) -> None:
            self._connect(agents)
            await own_setup(agents)
            self._check_standing(agents)

        self._env.setup = setup

    @asynccontextmanager
    async def serving(self) -> AsyncIterator[None]:
        async with self._env.serving():
            yield

    async def play(self, key: str, policy_url: str, other_urls: dict[str, str]) -> Json:
        task = self.tasks.get(key)
        state = Playing(policy_url, other_urls)
        token = playing.set(state)
        try:
            episode = await self._env.run_episode(task, ModelContext("policy", _client_at(policy_url)))
        finally:
            playing.reset(token)
        if state.refusal:
            raise MeshError(ErrorType.BAD_CONFIG, state.refusal)
        return read_episode(episode, self._policy_seats, state.response_ids)

    def _connect(self, agents: Any) -> None:
        state = playing.get()
        assert state is not None
        for seat in self._seats:
            agent = getattr(agents, seat)
            agent.ctx = replace(agent.ctx, client=_client_at(state.other_urls.get(seat, state.policy_url)))
            # It then starts its own proxy. The shared one keeps a client for each URL that it has ever seen.
            agent.interception = None

    def _check_standing(self, agents: Any) -> None:
        for seat in self._policy_seats:
            if not getattr(agents, seat).trainable:
                refuse(_needs_a_model(seat))


_loaded: dict[str, LoadedEnvironment] = {}


def load(config: VerifiersConfig) -> LoadedEnvironment:
    """The server and both of its splits share one load."""
    if not (version := importlib.metadata.version("verifiers")).startswith(_RELEASE):
        raise UsageError(f"this needs verifiers {_RELEASE}x, but {version} is installed")
    if (key := config.model_dump_json()) not in _loaded:
        confine()
        sys.modules[_IN_PROCESS] = harness
        try:
            _loaded[key] = LoadedEnvironment(config)
        except ValidationError as error:
            raise UsageError(f"env: {describe_invalid(error)}") from None
        except ImportError as error:
            raise UsageError(f"{error} ({error.__cause__})" if error.__cause__ else str(error)) from None
    return _loaded[key]


def _env_config(config: VerifiersConfig) -> Any:
    given = copy.deepcopy(config.env)
    given["taskset"] = given.get("taskset", {}) | {"id": _importable(config.taskset)}
    resolved = loaders.resolve_env_config(given)
    seats = agent_config_fields(resolved)
    for part in config.other_models.keys() - {JUDGE, *seats}:
        hint = did_you_mean(part, [*seats, JUDGE])
        raise UsageError(f"other_models: there is no seat '{part}'{hint}; the seats are {', '.join(seats)}")
    default_harness = loaders.default_harness_id(resolved.taskset.id)
    placed = {name: _placed(name, seat, default_harness, config) for name, seat in seats.items()}
    return resolved.model_copy(update=placed)


def _placed(name: str, seat: Any, default_harness: str, config: VerifiersConfig) -> Any:
    """The seat with a runtime and a harness on this machine."""
    if (seat.model or seat.client) and name not in config.other_models:
        raise UsageError(_needs_a_model(name))
    runtime = seat.runtime
    if runtime.type not in LOCAL_RUNTIMES and "runtime" in config.env.get(name, {}):
        raise UsageError(f"env.{name}.runtime: '{runtime.type}' is not one of {', '.join(LOCAL_RUNTIMES)}")
    if runtime.type in LOCAL_RUNTIMES and runtime.type != "subprocess":
        return seat
    # verifiers falls back on `bash`, which would give the model a shell here although the task has not asked for one.
    chosen = seat.harness.id if seat.harness else "null" if default_harness == "bash" else default_harness
    update = {"runtime": SubprocessConfig() if config.allow_host_commands else FilesOnly()}
    if chosen == "null":
        fields = seat.harness.model_dump() if seat.harness else {}
        update["harness"] = loaders.harness_config_type(_IN_PROCESS).model_validate(fields | {"id": _IN_PROCESS})
    elif not config.allow_host_commands:
        raise UsageError(
            f"the harness '{chosen}' would run on this machine without a sandbox; set "
            f"`env: {{{name}: {{runtime: {{type: docker}}}}}}`, or allow_host_commands"
        )
    return seat.model_copy(update=update)


def _importable(taskset: str) -> str:
    """The name by which verifiers imports a taskset, also in the processes of its tool servers."""
    if not taskset.endswith(".py"):
        return taskset
    file = Path(taskset).resolve()
    sys.path.append(str(file.parent))
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(file.parent)]))
    if Path(loaders.import_taskset(file.stem).__file__) != file:
        raise UsageError(f"another module is called '{file.stem}' too; rename {file.name}")
    return file.stem


def _client_at(url: str) -> Any:
    return EvalClientConfig(base_url=url, api_key_var=NO_KEY)


def _needs_a_model(seat: str) -> str:
    return f"the seat '{seat}' is not the policy's; name its model server, as in `other_models: {{{seat}: KEY}}`"
