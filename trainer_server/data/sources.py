"""The tasks to train and validate on."""

import contextlib
import tempfile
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
from ng_core.jsontext import Json
from ng_core.protocol.errors import MeshError, UsageError
from ng_core.routing import router_of
from ng_core.server.base import Context
from trainer_server.data.config import DataConfig, SourceConfig
from trainer_server.data.rows import Epochs, Rows, readable
from trainer_server.data.trainable import untrainable, with_replayable_cut

if TYPE_CHECKING:
    from ng_core.client.mesh import Mesh

# By split.
GeneratedFiles = dict[str, Path | None]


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
        if trainer.is_supervised:
            files = []
        elif not files:
            lacks = "has no train dataset of its own, and no classmethod generate_tasks gives that split"
            raise UsageError(f"sources.{name}: '{self.agent}' {lacks}; set train_fpath")
        self._task_digests: Json = {}
        self.train = Rows(row for file in files for row in self._rows(file, config, training=True))
        options = config.model_copy(update={"dataset_split": config.validation_split})
        if config.validation_split and not config.validation_fpath:
            files = self._files(config.train_fpath, "train")
        else:
            files = self._files(config.validation_fpath or generated.get("validation"), "validation")
        # Why each validation row that could not be read is left out.
        self.unreadable: list[str] = []
        rows = (row for file in files for row in self._rows(file, options, training=False))
        self.validation = Rows(islice(rows, config.validation_limit))
        self._epochs = Epochs(len(self.train), f"{trainer.seed} {name}")

    def task_of(self, draw: int) -> int:
        return self._epochs.row_of(draw)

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
        if self.config.teacher:
            chosen["teacher"] = self.config.teacher.name
        return Fingerprint(values=chosen | self._task_digests, chosen=chosen)

    def _files(self, named: Path | str | None, kind: str) -> list[str]:
        return [str(named)] if named else _own_files(self.agent, kind, _servers_of(self._context))

    def _rows(self, file: str, options: SourceConfig, *, training: bool) -> Iterator[Json]:
        limits: Json = {"max_row_bytes": self._context.max_body_bytes, "max_nesting": self._context.max_nesting}
        rows = read_rows(file, options.with_optional_prompt() if self._promptless else options, **limits)
        if self._promptless:
            rows = (with_needed_prompt(r, self.agent_for(r.data), self._promptless) if r.data else r for r in rows)
        for line, row in readable(rows, file, self._trainer.max_failure_rate, [] if training else self.unreadable):
            row[PARAMS] = row[PARAMS] | (options.sampling if training else options.validation_sampling)
            if training:
                if problem := untrainable(row[PARAMS]):
                    fix = f"To switch it off in every row, set it to null in the trainer's {PARAMS}"
                    raise UsageError(f"{file}, line {line}: {problem}. {fix}")
                row[PARAMS] = with_replayable_cut(row[PARAMS])
                self._task_digests |= task_digest(row)
            yield row


async def load_sources(trainer: DataConfig, context: Context, mesh: "Mesh") -> dict[str, TaskSource]:
    sources = {}
    for name in trainer.sources:
        with tempfile.TemporaryDirectory() as folder:
            generated = await _generated_files(
                trainer.source(name), _servers_of(context), mesh, Path(folder), only_validates=trainer.is_supervised
            )
            sources[name] = TaskSource(name, trainer, context, generated)
    return sources


async def _generated_files(
    source: SourceConfig, servers: dict[str, ServerInstance], mesh: "Mesh", folder: Path, *, only_validates: bool
) -> GeneratedFiles:
    """Beside training tasks, validation is generated only if those are. Only then is it known to be held out."""
    agent = source.agent.name
    if only_validates:
        if source.validation_fpath or _own_files(agent, "validation", servers):
            return {}
        generators = generators_for(agent, servers, or_unknown=True)
        return {"validation": await fetch_tasks(mesh, generators, "validation", folder, source.validation_limit)}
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
