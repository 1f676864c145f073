"""What a collection is to do, and whether it continues the run that is already on disk."""

import asyncio
import base64
import hashlib
import os
import stat
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice

from pydantic import Base64Bytes, Field, PositiveInt

from ng_core.client.directory import ServerInstance, reached_from
from ng_core.client.own_tasks import promptless_among, with_needed_prompt
from ng_core.config.load import MeshConfig
from ng_core.config.paths import find_path
from ng_core.config.settings import Settings
from ng_core.config.tree import Origin
from ng_core.datasets.options import DatasetOptions
from ng_core.datasets.reader import Row, read_rows
from ng_core.datasets.task_folders import task_digest
from ng_core.fingerprint import Fingerprint
from ng_core.jsontext import Json, dumps
from ng_core.protocol.body import Body
from ng_core.protocol.errors import MeshError, RunError, UsageError, did_you_mean
from ng_core.protocol.responses import without_nulls
from ng_core.routing import MULTI_TASK_AGENT, Router, router_of
from ng_core.scrubbing import Scrubber

FORMAT_VERSION = 2
_DIGEST_BYTES = 6
# The digest of a row that could not be read. It was never run, so it may be mended.
_UNREADABLE = bytes(_DIGEST_BYTES)
_SAMPLING_SETTINGS = ("seed", "prompt_column", "answer_column", "prompt_template")
# They are in no fingerprint, because the rows' digests cover them.
READING_SETTINGS = ("dataset_split", "dataset_subset", "dataset_encoding", "image_column")


class StoredFingerprint(Body):
    experiment: Json
    num_repeats: PositiveInt
    limit: int | None
    row_digests: Base64Bytes

    @property
    def tasks(self) -> int:
        return len(self.row_digests) // _DIGEST_BYTES

    def has_row(self, task: int, row: Row) -> bool:
        """Whether this is the row that the run had in that place."""
        return _digest(row) == _digest_at(self.row_digests, task)

    def changed_rows(self, digests: bytes | bytearray) -> list[int]:
        """Among the tasks that both have. A row that could not be read does not count."""
        both = range(min(self.tasks, len(digests) // _DIGEST_BYTES))
        return [n for n in both if _digest_at(self.row_digests, n) not in (_digest_at(digests, n), _UNREADABLE)]


class RunRecord(Body):
    """`X_run.json`, as it is read back."""

    format_version: PositiveInt
    input: str
    config: Json
    fingerprint: StoredFingerprint
    # An earlier release recorded neither. The copy's path is relative to the record's folder.
    input_copy: str | None = None
    provenance: Json = Field(default_factory=dict)

    def dataset_options(self) -> DatasetOptions:
        """Return the settings with which the run read its rows."""
        saved = {name: self.fingerprint.experiment.get(name) for name in DatasetOptions.model_fields}
        saved |= {name: self.config.get(name) for name in READING_SETTINGS}
        return DatasetOptions.model_validate(without_nulls(saved))


@dataclass
class Plan:
    agent: str
    source: str
    repeats: int
    settings: Settings
    # For a mixed dataset. Unless `agent` is a server that does the same, each row goes straight to its own agent.
    router: Router | None
    # The agents that are called and all that they reach, by key.
    servers: dict[str, ServerInstance] = field(default_factory=dict)
    digests: bytearray = field(default_factory=bytearray)
    task_digests: Json = field(default_factory=dict)
    tasks_by_agent: Counter[str] = field(default_factory=Counter)
    # The input file's, from before it was counted.
    stamp: tuple[int, ...] | None = None
    # The agents whose rows need no prompt.
    promptless: frozenset[str] = frozenset()

    @property
    def tasks(self) -> int:
        return len(self.digests) // _DIGEST_BYTES

    @property
    def overrides(self) -> Json:
        return self.settings.responses_create_params.model_dump(exclude_unset=True)

    @property
    def called(self) -> list[str]:
        return [self.agent] if self.agent in self.servers else list(self.tasks_by_agent)

    def agent_for(self, row: Row) -> str | None:
        """None for a row of a mixed dataset that can't be read or names no agent."""
        return (None if row.data is None else self.router.agent_for(row.data)) if self.router else self.agent

    def rows(self) -> Iterator[tuple[int, Row]]:
        """Read the input again, making sure that it is what was counted."""
        task = -1
        for task, row in enumerate(islice(self._read(), self.tasks)):
            untouched = self.stamp and self.stamp == _stamp_of(self.source)
            if not untouched and _digest(row) != _digest_at(self.digests, task):
                raise RunError(f"{self.source} changed at line {row.line} while it was being read")
            yield task, row
        if task + 1 < self.tasks:
            raise RunError(f"{self.source} became shorter while it was being read")

    def experiment(self, scrub: Scrubber) -> Fingerprint:
        settings = {
            "agent_name": self.agent,
            **{name: value for name in _SAMPLING_SETTINGS if (value := getattr(self.settings, name)) is not None},
            **{f"responses_create_params.{name}": value for name, value in self.overrides.items()},
        }
        parts = {"": Fingerprint(values=settings | self.task_digests, chosen=settings)}
        return Fingerprint.of_parts(parts | {f"{key}.": i.fingerprint for key, i in self.servers.items()}, scrub)

    def record(self, public_config: Json, experiment: Json, scrub: Scrubber) -> Json:
        """The contents of `X_run.json`."""
        fingerprint = {
            "experiment": experiment,
            "num_repeats": self.repeats,
            "limit": self.settings.limit,
            "row_digests": base64.b64encode(self.digests).decode(),
        }
        source = scrub(self.source)
        return {"format_version": FORMAT_VERSION, "input": source, "config": public_config, "fingerprint": fingerprint}

    def _read(self) -> Iterator[Row]:
        limits: Json = {"max_row_bytes": self.settings.max_body_bytes, "max_nesting": self.settings.max_nesting}
        options = self.settings.with_optional_prompt() if self.promptless else self.settings
        for row in islice(read_rows(self.source, options, **limits), self.settings.limit):
            try:
                agent = self.agent_for(row)
            except MeshError as error:
                row = Row(row.line, None, error.message)
            else:
                if self.promptless and agent:
                    row = with_needed_prompt(row, agent, self.promptless)
            yield row


async def make_plan(config: MeshConfig, instances: list[ServerInstance]) -> Plan:
    settings = config.settings
    by_key = {instance.process_name: instance for instance in instances}
    agent, router = choose_agent(settings.agent_name, by_key)
    if named := settings.input_jsonl_fpath:
        source = str(find_path(named, config.tree.origin_at(("input_jsonl_fpath",))) or named)
        repeats = 1
    elif router:
        raise UsageError(
            f"pass a mixed +input_jsonl_fpath, or choose an agent with +agent_name: {', '.join(router.agents)}"
        )
    else:
        source, repeats = _default_dataset(agent, by_key)
    if os.path.exists(source) and not (os.path.isfile(source) or os.path.isdir(source)):
        raise UsageError(f"{named} is a pipe or a device, but the input is read twice; save it to a file")
    plan = Plan(agent, source, settings.num_repeats or repeats, settings, router, stamp=_stamp_of(source))
    plan.promptless = promptless_among(router.agents if router else [agent], by_key)
    first_error = None
    for count, row in enumerate(plan._read()):
        plan.digests += _digest(row)
        plan.task_digests |= task_digest(row.data or {})
        first_error = first_error or (row.error and f"line {row.line}: {row.error}")
        if key := plan.agent_for(row):
            plan.tasks_by_agent[key] += 1
        if count % 1000 == 0:
            await asyncio.sleep(0)  # Lets Ctrl-C through.
    if router and not plan.tasks_by_agent:
        raise UsageError(f"{source}, {first_error}. Or choose an agent with +agent_name: {', '.join(router.agents)}")
    if unscored := [key for key in plan.tasks_by_agent if not by_key[key].scores]:
        raise UsageError(f"'{unscored[0]}' has no resources_server or no model_server, so it can't score rollouts")
    called = [agent] if agent in by_key else plan.tasks_by_agent
    plan.servers = {key: by_key[key] for caller in called for key in reached_from(caller, instances)}
    return plan


def differences(saved: RunRecord, plan: Plan, experiment: Fingerprint) -> list[str]:
    """What keeps the new run from continuing the old one. More rows under a higher limit, or more repeats, do not."""
    old = saved.fingerprint
    # Further rows of a mixed dataset may bring further servers. Any other new server shows in a changed reference.
    added = {key for key in plan.servers if f"{key}.implementation" not in old.experiment}
    chosen = {name: value for name, value in experiment.chosen.items() if name.partition(".")[0] not in added}
    found = experiment.model_copy(update={"chosen": chosen}).changes_from(old.experiment)
    if plan.repeats < old.num_repeats:
        found.append(f"num_repeats was {old.num_repeats} and is now lower, {plan.repeats}")
    had = old.tasks
    has = plan.tasks
    if has < had and has == plan.settings.limit:
        found.append(f"limit is {has}, but the run already covers {had} rows")
    elif has < had or (has > had and had != old.limit):
        found.append(f"the input had {had} rows and now has {has}")
    if changed := old.changed_rows(plan.digests):
        more = f" and {len(changed) - 5} more" if len(changed) > 5 else ""
        found.append(f"input rows differ (counting from 1): {', '.join(str(n + 1) for n in changed[:5])}{more}")
    return found


def _stamp_of(source: str) -> tuple[int, ...] | None:
    """What any write to a file changes. None for a folder or a name on the Hub."""
    try:
        status = os.stat(source)
    except (OSError, ValueError):
        return None
    return (status.st_ino, status.st_size, status.st_ctime_ns) if stat.S_ISREG(status.st_mode) else None


def _digest(row: Row) -> bytes:
    return _UNREADABLE if row.data is None else hashlib.blake2b(dumps(row.data), digest_size=_DIGEST_BYTES).digest()


def _digest_at(digests: bytes | bytearray, task: int) -> bytes | bytearray:
    return digests[task * _DIGEST_BYTES : (task + 1) * _DIGEST_BYTES]


def choose_agent(name: str | None, servers: dict[str, ServerInstance]) -> tuple[str, Router | None]:
    agents = [key for key, instance in servers.items() if instance.server_type == "responses_api_agents"]
    if not agents:
        raise UsageError("the config has no agent (responses_api_agents)")
    routers = [key for key in agents if servers[key].data_sources is not None]
    name = name or next((keys[0] for keys in (routers, agents) if len(keys) == 1), MULTI_TASK_AGENT)
    if name in agents:
        return name, router_of(name, servers.values())
    if name == MULTI_TASK_AGENT and name not in servers:
        return name, Router([key for key in agents if key not in routers], servers.values(), {})
    raise UsageError(f"agent_name: there is no agent '{name}'{did_you_mean(name, agents)}")


def datasets_of(agent: str, servers: dict[str, ServerInstance]) -> list[Json]:
    return [entry for key in (agent, *servers[agent].references) for entry in servers[key].datasets]


def _default_dataset(agent: str, servers: dict[str, ServerInstance]) -> tuple[str, int]:
    entries = datasets_of(agent, servers)
    for wanted in ("validation", "benchmark", "example"):
        for entry in entries:
            if entry.get("type", "example") == wanted:
                # A mesh in containers names its datasets as a config would.
                return str(find_path(name := entry["jsonl_fpath"], Origin()) or name), int(entry.get("num_repeats", 1))
    lacks = "has no validation or example dataset of its own, and no classmethod generate_tasks gives that split"
    raise UsageError(f"pass +input_jsonl_fpath=FILE: '{agent}' {lacks}")
