"""An agent whose tasks, episodes and rewards all come from another library's catalogue."""

import hashlib
import json
import math
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import Field

from agent_servers.clients.model import MeshModelClient, ModelClient
from agent_servers.delegating import DelegatingAgent, DelegatingConfig
from agent_servers.other_models import watched_urls
from agent_servers.server import RunMode
from ng_core.config.schema import Count, ModelRef, ServerConfig, Whole
from ng_core.config.tree import KeyPath
from ng_core.jsontext import Json
from ng_core.protocol.error_types import ErrorType
from ng_core.protocol.errors import MeshError
from ng_core.protocol.rollout import Rollout


class CatalogueConfig(DelegatingConfig):
    other_models: dict[str, ModelRef] = Field(
        default_factory=dict,
        description="The model server for each part that the policy does not play, such as a grader or an opponent. "
        "Their tokens are never trained on.",
    )
    max_tasks: Count | None = Field(
        default=None,
        description="Only this many tasks are used, from the start, before they are split. Unset, all are used, or "
        "1000 if they never end.",
    )
    validation_fraction: Annotated[float, Field(ge=0, le=1)] = Field(
        default=0.2, description="The share of the tasks that is held out. Set it to 1 to evaluate on all of them."
    )
    seed: Whole = Field(default=0, description="Decides which tasks are held out.")
    allow_host_commands: bool = Field(
        default=False,
        description="Lets the task run commands on this machine, without a sandbox. The model's code can then do all "
        "that you can.",
    )

    def conflicts(self, servers: Mapping[str, ServerConfig]) -> Iterator[tuple[KeyPath, str]]:
        if self.resources_server:
            yield ("resources_server",), "has no use here, because the task gives its own reward"


@dataclass(frozen=True)
class Entry:
    """One task of a catalogue."""

    digest: str
    # How many tasks with the same content come before it.
    copy: int
    name: str
    # It is only shown: the library builds the prompt that the model sees.
    prompt: str

    @property
    def key(self) -> str:
        return f"{self.digest}.{self.copy}"

    def row(self) -> Json:
        messages = [{"role": "user", "content": self.prompt}] if self.prompt else []
        return {"responses_create_params": {"input": messages}, "task_name": self.name, "task_key": self.key}


class Tasks:
    """A library's own task objects, known by their content, because many catalogues shuffle their order."""

    def __init__(self) -> None:
        self.entries: list[Entry] = []
        self._by_key: dict[str, Any] = {}
        self._copies = Counter[str]()

    def add(self, task: Any, content: Any, name: str, prompt: str) -> None:
        digest = _digest(content)
        entry = Entry(digest, self._copies[digest], name, prompt)
        self._copies[digest] += 1
        self._by_key[entry.key] = task
        self.entries.append(entry)

    def get(self, key: str) -> Any:
        if key not in self._by_key:
            message = f"the catalogue has no task with the key '{key}'; the row is from other settings or versions"
            raise MeshError(ErrorType.INVALID_TASK, message)
        return self._by_key[key]


def _digest(content: Any) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:24]


def rows_of(entries: list[Entry], config: CatalogueConfig, split: str) -> Iterator[Json]:
    """All copies of a task are in the same split. Neither it nor its order depends on the order of `entries`."""
    ordered = sorted(entries, key=lambda entry: (_digest([config.seed, entry.digest]), entry.copy))
    digests = list(dict.fromkeys(entry.digest for entry in ordered))
    # Without the rounding, 0.14 of 50 would be a little over 7.
    held_out = set(digests[: math.ceil(round(config.validation_fraction * len(digests), 6))])
    return (entry.row() for entry in ordered if (entry.digest in held_out) == (split == "validation"))


class CatalogueAgent(DelegatingAgent):
    config: CatalogueConfig

    async def play(self, key: str, row: Json, policy_url: str, other_urls: dict[str, str]) -> Json:
        """Play the task with this key, and return rLLM's form of the episode."""
        raise NotImplementedError

    async def delegate(self, row: Json, model: ModelClient, mode: RunMode) -> Any:
        if not isinstance(key := row.get("task_key"), str):
            raise MeshError(ErrorType.INVALID_TASK, "the row has no task_key; this agent plays only its own tasks")
        rollout = model.rollout if isinstance(model, MeshModelClient) else Rollout.of_request({})
        servers = {part: server.name for part, server in self.config.other_models.items()}
        async with watched_urls(self.mesh, servers, rollout) as other_urls:
            try:
                playing = self.play(key, row, await model.base_url(), other_urls)
                return {"episode": await model.within(self.config.timeout, playing)}
            except TimeoutError:
                message = f"the episode ran past its timeout of {self.config.timeout:g} s"
                raise MeshError(ErrorType.TIMEOUT, message) from None
