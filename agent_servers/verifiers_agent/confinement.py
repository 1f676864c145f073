"""Keeps verifiers to our model servers and to this machine, and the model's code off this machine.

Its settings can't do that alone, because an environment's code may build judges, agents and runtimes of its own, whose
defaults are Prime's services. So the few functions through which all of them pass are replaced, in this process only.
"""

import ssl
from collections import defaultdict
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NoReturn

import httpx
from verifiers.v1 import graph, judge, runtimes
from verifiers.v1.clients import base as base_client
from verifiers.v1.clients import eval as eval_client

from agent_servers.verifiers_agent.config import JUDGE
from ng_core.protocol.errors import UsageError

LOCAL_RUNTIMES = ("subprocess", "docker", "podman", "apptainer")
# verifiers reads a key from the variable that it is told, and our URLs need none.
NO_KEY = "ROLLMESH_NEEDS_NO_KEY"
# Making one takes longer than the rest of a short episode.
TLS = ssl.create_default_context()

_runtime_class = runtimes._runtime_cls
_build_openai = judge.build_async_openai
_commit = graph.PendingTurn.commit


@dataclass
class Playing:
    """What one episode may call, and what it has done."""

    policy_url: str
    other_urls: dict[str, str]
    # By the id of verifiers' trace.
    response_ids: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    # It is kept here because an environment may catch the exception and give a reward of 0.
    refusal: str | None = None


playing = ContextVar[Playing | None]("playing", default=None)


class FilesOnly(runtimes.SubprocessConfig):  # type: ignore[misc]
    """The runtime of a seat that has no sandbox."""


class _FilesOnlyRuntime(runtimes.SubprocessRuntime):  # type: ignore[misc]
    async def run(self, argv: list[str], *_: Any, **__: Any) -> NoReturn:
        refuse(
            f"the task runs a command ({argv[0]}), which may be the model's code; give its seat "
            "`runtime: {type: docker}` under `env`, or set allow_host_commands"
        )

    open_process = run
    run_background = run

    async def alive(self) -> bool:
        return True


def refuse(reason: str) -> NoReturn:
    if episode := playing.get():
        episode.refusal = episode.refusal or reason
    raise UsageError(reason)


def confine() -> None:
    runtimes._runtime_cls = _local_runtime_class
    judge.build_async_openai = _judge_client
    base_client.build_async_httpx = _http_client
    eval_client.build_async_httpx = _http_client
    graph.PendingTurn.commit = _commit_and_note


def _local_runtime_class(config: Any) -> Any:
    if config.type not in LOCAL_RUNTIMES:
        refuse(f"the runtime '{config.type}' is not on this machine; choose one of {', '.join(LOCAL_RUNTIMES)}")
    return _FilesOnlyRuntime if isinstance(config, FilesOnly) else _runtime_class(config)


def _judge_client(config: Any) -> Any:
    episode = playing.get()
    if episode is None or JUDGE not in episode.other_urls:
        refuse(f"the task calls a judge; name its model server, as in `other_models: {{{JUDGE}: KEY}}`")
    return _build_openai(base_client.BaseClientConfig(base_url=episode.other_urls[JUDGE], api_key_var=NO_KEY))


def _http_client(config: Any) -> httpx.AsyncClient:
    episode = playing.get()
    if episode is None or config.base_url not in (episode.policy_url, *episode.other_urls.values()):
        refuse(f"the environment calls a model at {httpx.URL(config.base_url).host}, which is not a server of ours")
    return httpx.AsyncClient(timeout=None, verify=TLS, trust_env=False)


def _commit_and_note(turn: Any, response: Any, *more: Any, **options: Any) -> Any:
    """verifiers' trace lacks the ids of its replies, by which a seat claims its tokens."""
    if episode := playing.get():
        episode.response_ids[turn.trace.id].append(response.id)
    return _commit(turn, response, *more, **options)
