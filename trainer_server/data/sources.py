"""The tasks to train and validate on."""

import contextlib
import functools
import hashlib
import logging
import random
import tempfile
from array import array
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

from ng_core.client.directory import ServerInstance
from ng_core.client.own_tasks import fetch_tasks, generators_for, promptless_among, with_needed_prompt
from ng_core.datasets.reader import read_rows
from ng_core.datasets.task_folders import task_digest
from ng_core.datasets.tasks import PARAMS
from ng_core.fingerprint import Fingerprint
from ng_core.jsontext import Json, dumps, loads
from ng_core.protocol.errors import MeshError, UsageError
from ng_core.routing import router_of
from ng_core.server.base import Context
from trainer_server.data.config import DataConfig, SourceConfig
from trainer_server.data.trainable import untrainable

if TYPE_CHECKING:
    from ng_core.client.mesh import Mesh

logger = logging.getLogger(__name__)
# By split.
GeneratedFiles = dict[str, Path | None]


class Tasks:
    """Rows for random access. They wait in an unnamed file, so a large dataset takes little memory."""

    def __init__(self, rows: Iterator[Json]) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._offsets = array("q")
        digest = hashlib.sha256()
        for row in rows:
            self._offsets.append(self._file.tell())
            line = dumps(row) + b"\n"
            self._file.write(line)
            digest.update(line)
        self.digest = digest.hexdigest()[:16]

    def __len__(self) -> int:
        return len(self._offsets)

    def __getitem__(self, index: int) -> Json:
        self._file.seek(self._offsets[index])
        return loads(self._file.readline())  # type: ignore[no-any-return]


class TaskSource:
    """An agent with its datasets."""

    def __init__(self, name: str, trainer: DataConfig, context: Context, generated: GeneratedFiles) -> None:
        self.name = name
        self.config = trainer.source(name)
        self._trainer = trainer
        self._context = context
        config = self.config
        self.agent = config.agent.name
        self.router = router_of(self.agent, context.directory.instances)
        self._promptless = promptless_among(self.router.agents if self.router else [self.agent], _servers_of(context))
        files = self._files(config.train_fpath or generated.get("train"), "train") or self._files(None, "example")
        if not files:
            lacks = "has no train dataset of its own, and no classmethod generate_tasks gives that split"
            raise UsageError(f"sources.{name}: '{self.agent}' {lacks}; set train_fpath")
        self._task_digests: Json = {}
        self.train = Tasks(row for file in files for row in self._rows(file, config, training=True))
        options = config.model_copy(update={"dataset_split": config.validation_split})
        if config.validation_split and not config.validation_fpath:
            files = self._files(config.train_fpath, "train")
        else:
            files = self._files(config.validation_fpath or generated.get("validation"), "validation")
        # Why each validation row that could not be read is left out.
        self.unreadable: list[str] = []
        rows = (row for file in files for row in self._rows(file, options, training=False))
        self.validation = Tasks(islice(rows, config.validation_limit))
        # Near the end of an epoch, groups of two are in flight.
        self._order_of = functools.lru_cache(maxsize=2)(self._shuffled)

    def task_of(self, draw: int) -> int:
        """Each epoch is a new shuffle, so the count of draws is the whole data position."""
        epoch, position = divmod(draw, len(self.train))
        return self._order_of(epoch)[position]

    def row(self, task: int, *, training: bool) -> Json:
        """Where the trainer sets no temperature, the agent's own counts, else the model's, which is 1."""
        row = (self.train if training else self.validation)[task]
        config = self.config
        blocks = [config.responses_create_params, *([] if training else [config.validation_params])]
        if not any("temperature" in block.model_fields_set for block in blocks):
            del row[PARAMS]["temperature"]
        return row

    def agent_for(self, row: Json) -> str:
        with contextlib.suppress(MeshError):
            return self.router.agent_for(row) if self.router else self.agent
        return self.agent

    def fingerprint(self) -> Fingerprint:
        decisive = {"weight", "group_size", "max_prompt_tokens", "max_sequence_tokens"}
        rows = f"{len(self.train)} rows with the digest {self.train.digest}"
        chosen = self.config.model_dump(include=decisive) | {"agent": self.agent, "data": rows} | self.config.sampling
        return Fingerprint(values=chosen | self._task_digests, chosen=chosen)

    def _shuffled(self, epoch: int) -> list[int]:
        order = list(range(len(self.train)))
        random.Random(f"{self._trainer.seed} {self.name} {epoch}").shuffle(order)
        return order

    def _files(self, named: Path | str | None, kind: str) -> list[str]:
        return [str(named)] if named else _own_files(self.agent, kind, _servers_of(self._context))

    def _rows(self, file: str, options: SourceConfig, *, training: bool) -> Iterator[Json]:
        limits = {"max_row_bytes": self._context.max_body_bytes, "max_nesting": self._context.max_nesting}
        count = 0
        unreadable = 0
        first = ""
        for row in read_rows(file, options.with_optional_prompt() if self._promptless else options, **limits):
            count += 1
            if self._promptless and row.data:
                row = with_needed_prompt(row, self.agent_for(row.data), self._promptless)
            if row.data is None:
                unreadable += 1
                first = first or f"line {row.line}: {row.error}"
                if not training:
                    self.unreadable.append(f"{file}, line {row.line}: {row.error}")
                if unreadable <= 5:
                    logger.warning("%s, line %d is left out: %s", file, row.line, row.error)
                continue
            row.data[PARAMS] = row.data[PARAMS] | (options.sampling if training else options.validation_sampling)
            if training and (problem := untrainable(row.data[PARAMS])):
                fix = f"To switch it off in every row, set it to null in the trainer's {PARAMS}"
                raise UsageError(f"{file}, line {row.line}: {problem}. {fix}")
            if training:
                self._task_digests |= task_digest(row.data)
            yield row.data
        if unreadable > self._trainer.max_failure_rate * count:
            raise UsageError(f"{file}: {unreadable} of {count} rows can't be read (max_failure_rate); {first}")
        if unreadable > 5:
            logger.warning("%s: %d of %d rows are left out", file, unreadable, count)


async def load_sources(trainer: DataConfig, context: Context, mesh: "Mesh") -> dict[str, TaskSource]:
    sources = {}
    for name in trainer.sources:
        with tempfile.TemporaryDirectory() as folder:
            generated = await _generated_files(trainer.source(name), _servers_of(context), mesh, Path(folder))
            sources[name] = TaskSource(name, trainer, context, generated)
    return sources


async def _generated_files(
    source: SourceConfig, servers: dict[str, ServerInstance], mesh: "Mesh", folder: Path
) -> GeneratedFiles:
    """Validation is generated only along with training, because only then is it known to be held out."""
    agent = source.agent.name
    if source.train_fpath or _own_files(agent, "train", servers):
        return {}
    generators = generators_for(agent, servers, or_unknown=not _own_files(agent, "example", servers))
    files = {"train": await fetch_tasks(mesh, generators, "train", folder, None)}
    if files["train"] and not (source.validation_fpath or _own_files(agent, "validation", servers)):
        files["validation"] = await fetch_tasks(mesh, generators, "validation", folder, source.validation_limit)
    return files


def _own_files(agent: str, kind: str, servers: dict[str, ServerInstance]) -> list[str]:
    # The rows of a router's agents do not say whose they are.
    is_router = servers[agent].data_sources is not None
    owners = [agent, *(() if is_router else servers[agent].references)]
    entries = [entry for key in owners for entry in servers[key].datasets]
    # Our own examples are a few rows to try a server with. They are trained on only as a `train_fpath`.
    entries = [entry for entry in entries if kind != "example" or entry.get("source") != "rollmesh"]
    return [entry["jsonl_fpath"] for entry in entries if entry.get("type", "example") == kind]


def _servers_of(context: Context) -> dict[str, ServerInstance]:
    return {instance.process_name: instance for instance in context.directory.instances}
