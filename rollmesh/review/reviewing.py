"""One review: choose the rollouts, find or start the servers, and resume or begin."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable, Iterator
from typing import TYPE_CHECKING, NamedTuple

from ng_core.client.directory import ServerInstance
from ng_core.client.input_check import InputCheck, InputsChanged
from ng_core.client.runner import Runner
from ng_core.config.load import MeshConfig
from ng_core.fingerprint import Fingerprint
from ng_core.jsontext import Json
from ng_core.protocol.errors import RunError, UsageError
from rollmesh.collect.collector import Work, find_head, ready_servers, started_servers
from rollmesh.collect.display import Display
from rollmesh.collect.held_scores import HeldScores
from rollmesh.collect.spending import Spending
from rollmesh.launch.head_client import client_of_head
from rollmesh.launch.layout import instances_of
from rollmesh.review.files import ELSEWHERE, FORMAT_VERSION, ReviewFiles, ReviewPaths
from rollmesh.review.reviewer import Reviewer
from rollmesh.review.source import Source, StepFile
from rollmesh.review.workers import Workers
from rollmesh.used_settings import typed_settings

if TYPE_CHECKING:
    from ng_core.client.mesh import Mesh

logger = logging.getLogger(__name__)
_START_AGAIN = f"Pass +overwrite=true to discard it and start again, or {ELSEWHERE}."


class Reviewed(NamedTuple):
    paths: ReviewPaths
    # The contents of the record, and the lines of the metrics.
    record: Json
    metrics: list[Json]

    @property
    def is_complete(self) -> bool:
        return bool(self.record["reviewed"] == self.record["expected"])


def paths_of(source: Source, reviewer: Reviewer, config: MeshConfig) -> ReviewPaths:
    # An output that a config file names is for collecting.
    output = typed_settings(config).get("output_jsonl_fpath")
    return ReviewPaths.choose(source, config.settings.review_name or reviewer.default_name, output)


async def review(source: Source, reviewer: Reviewer, config: MeshConfig, display: Display) -> Reviewed:
    """Use the config's servers, or without any the running mesh."""
    with ReviewFiles(paths_of(source, reviewer, config)) as files:
        reviewing = _Reviewing(source, reviewer, config, display, files)
        await reviewing.choose()
        if config.servers:
            return await reviewing.on_own_servers()
        return await reviewing.on_running_mesh()


class _Reviewing:
    def __init__(
        self, source: Source, reviewer: Reviewer, config: MeshConfig, display: Display, files: ReviewFiles
    ) -> None:
        self._source = source
        self._reviewer = reviewer
        self._config = config
        self._settings = config.settings
        self._display = display
        self._files = files
        # The keys of each file's rollouts that the review covers, in the file's order.
        self._keys: dict[StepFile, list[str]] = {}

    async def choose(self) -> None:
        """What an earlier start has reviewed stays a part of the review, so a lower limit loses nothing."""
        if not self._settings.overwrite:
            self._files.index()
        for file in self._source.files:
            self._keys[file] = self._choose_in(file)
            await asyncio.sleep(0)  # Lets Ctrl-C through.
        if not any(self._keys.values()):
            raise UsageError(f"{self._source.path} has no scored rollouts")

    async def on_own_servers(self) -> Reviewed:
        instances = instances_of(self._config)
        keys = self._reviewer.servers(instances)

        async def with_mesh(work: Work) -> None:
            from ng_core.client.mesh import Mesh

            logs = self._files.paths.logs
            async with (
                started_servers(self._config, instances, keys, self._display, logs) as launcher,
                contextlib.aclosing(Mesh(launcher.directory(*self._reviewer.called))) as mesh,
            ):
                await launcher.until_ready()
                await launcher.during(work(mesh))

        return await self._review({i.process_name: i for i in instances if i.process_name in keys}, with_mesh)

    async def on_running_mesh(self) -> Reviewed:
        async with contextlib.aclosing(client_of_head(self._settings)) as mesh:
            await find_head(mesh)
            keys = self._reviewer.servers(mesh.instances)
            servers = await ready_servers(mesh, keys, self._settings.startup_timeout)
            reviewed = await self._review(servers, lambda work: work(mesh))
            await mesh.refresh()
            for key, began in servers.items():
                if mesh.book[key][0].fingerprint != began.fingerprint:
                    raise RunError(f"{key} changed during the review, which may mix two versions. {_START_AGAIN}")
            return reviewed

    def _choose_in(self, file: StepFile) -> list[str]:
        in_order = []

        def noting_keys() -> Iterator[tuple[str, Json]]:
            for key, record in file.rollouts(self._settings):
                in_order.append(key)
                yield key, record

        chosen = set(self._reviewer.choose(file, noting_keys()))
        return [key for key in in_order if key in chosen or key in self._files.offsets]

    async def _review(
        self, servers: dict[str, ServerInstance], with_mesh: Callable[[Work], Awaitable[None]]
    ) -> Reviewed:
        fingerprint = self._fingerprint(servers)
        continued = self._continued_record(fingerprint)
        record: Json = {
            "format_version": FORMAT_VERSION,
            "kind": self._reviewer.kind,
            "title": self._reviewer.title,
            "fingerprint": fingerprint.after(continued.get("fingerprint", {})),
        }
        models = [key for key, server in servers.items() if server.server_type == "responses_api_models"]
        spending = Spending(models, continued.get("models", {}))
        workers = Workers(self._reviewer, self._keys, self._files, spending, self._settings, self._display)
        metrics: list[Json] = []

        def save_record() -> None:
            record["models"] = {key: usage.to_json() for key, usage in spending.by_model().items()}
            self._files.save_record(record)

        def finish() -> None:
            metrics.extend(self._metrics())
            record.update(workers.counts() | self._reviewer.findings(metrics))
            self._files.finish((key for keys in self._keys.values() for key in keys), metrics, workers.failures)
            save_record()

        async def work(mesh: "Mesh") -> None:
            runner = Runner(mesh, self._settings.max_attempts)
            await self._reviewer.prepare(runner)
            await workers.prepare(runner)
            outputs = [*self._files.paths.outputs, self._source.run_folder or self._source.path]
            check = InputCheck(mesh, servers.values(), record["fingerprint"], outputs)
            try:
                await check.confirm()
            except InputsChanged as error:
                raise UsageError(str(error)) from None
            # Not sooner: servers that fail to start must not cost the review that +overwrite would replace.
            self._files.begin(record)
            try:
                await workers.run(HeldScores(check, save_record), save_record)
            except asyncio.CancelledError:
                self._display.stopped()
                raise
            finally:
                finish()

        counts = workers.counts()
        if counts["reviewed"] == counts["expected"]:
            logger.info("Nothing to do: all %d rollouts are reviewed.", counts["reviewed"])
            finish()
        else:
            if counts["reviewed"]:
                logger.info("Resuming: %d of %d rollouts are reviewed.", counts["reviewed"], counts["expected"])
            await with_mesh(work)
        return Reviewed(self._files.paths, record, metrics)

    def _fingerprint(self, servers: dict[str, ServerInstance]) -> Fingerprint:
        # No path is in it, so that a folder may move.
        reviewed = "a training run" if self._source.path == self._source.run_folder else self._source.path.name
        settings = {"kind": self._reviewer.kind, "what is reviewed": reviewed} | self._reviewer.decisive
        parts = {"": Fingerprint(values=settings, chosen=settings)}
        parts |= {f"{key}.": server.fingerprint for key, server in servers.items()}
        return Fingerprint.of_parts(parts, self._display.log_sink.scrub)

    def _continued_record(self, fingerprint: Fingerprint) -> Json:
        """Return the record on disk if this review continues that one, and else nothing. Saved work is not given up."""
        saved = self._files.paths.saved_record()
        if not (saved and self._files.offsets):
            self._files.forget()
            return {}
        reasons = fingerprint.changes_from(saved["fingerprint"])
        if not any(key in self._files.offsets for keys in self._keys.values() for key in keys):
            reasons.append(f"none of its rollouts is in {self._source.path}")
        if not self._settings.resume_from_cache:
            reasons.append("resume_from_cache is false")
        if reasons:
            listed = "".join(f"\n  {reason}" for reason in reasons)
            path = self._files.paths.rollouts
            raise UsageError(f"{path} holds a review that this one can't continue:{listed}\n{_START_AGAIN}")
        return saved

    def _metrics(self) -> Iterator[Json]:
        for file, keys in self._keys.items():
            if keys:
                figures = self._reviewer.metrics(self._files.rows(keys))
                missing = sum(key not in self._files.offsets for key in keys)
                yield {"step": file.step, "split": file.split, **figures, "missing": missing}
