"""The collector: find or start the mesh, resume or begin the run, and report on it."""

import asyncio
import contextlib
import logging
import os
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from ng_core.background import alongside
from ng_core.client.directory import RAY_DETECTION_SECONDS, ServerInstance, reached_from
from ng_core.client.input_check import InputCheck, InputsChanged
from ng_core.config.load import MeshConfig
from ng_core.config.settings import Settings
from ng_core.config.tree import Origin
from ng_core.config.yaml_reader import read_yaml
from ng_core.fingerprint import Fingerprint
from ng_core.jsontext import Json
from ng_core.protocol.error_types import ErrorType
from ng_core.protocol.errors import MeshError, RunError, UsageError
from ng_core.run_outputs import outputs_of
from rollmesh.collect.collection import Collection
from rollmesh.collect.display import Display
from rollmesh.collect.files import START_AGAIN, RunFiles
from rollmesh.collect.generated import Generation
from rollmesh.collect.held_scores import HeldScores
from rollmesh.collect.plan import Plan, RunRecord, differences, make_plan
from rollmesh.handover.bundle import Bundle
from rollmesh.handover.of_collection import bundle_of_collection
from rollmesh.handover.provenance import continued as continued_provenance
from rollmesh.launch.choice import launcher_for
from rollmesh.launch.head_client import client_of_head
from rollmesh.launch.layout import instances_of
from rollmesh.launch.local import Launcher
from rollmesh.tuning import raise_open_file_limit

if TYPE_CHECKING:
    from ng_core.client.mesh import Mesh

logger = logging.getLogger(__name__)
# Covers `ng_run ... &` just before.
_HEAD_PATIENCE = 3
_POLL_SECONDS = 0.2

Work = Callable[["Mesh"], Coroutine[None, None, None]]


class CollectionType(NamedTuple):
    """These two parts are all that sets re-scoring apart from collecting."""

    plan: Callable[[MeshConfig, list[ServerInstance]], Awaitable[Plan]]
    collection: Callable[..., Collection]


_NEW_ROLLOUTS = CollectionType(make_plan, Collection)


async def collect(config: MeshConfig, display: Display, kind: CollectionType = _NEW_ROLLOUTS) -> bool:
    """Use the config's servers, or without any the running mesh. Return whether every rollout is scored."""
    if config.servers:
        return await _with_own_mesh(config, display, kind)
    return await _with_running_mesh(config, display, kind)


async def collect_on(launcher: Launcher, config: MeshConfig, display: Display) -> bool:
    """Use the servers that this process has started already. Return whether every rollout is scored."""
    if generation := Generation.needed_by(config, launcher.instances):
        from ng_core.client.mesh import Mesh

        async with contextlib.aclosing(Mesh(launcher.directory(generation.agent))) as mesh:
            config = await launcher.during(generation.config_with_tasks(config, mesh, _folder_of(config)))
    plan = await make_plan(config, launcher.instances)
    with_mesh = partial(_on_launched_servers, launcher, plan)
    files = _files_of(plan)
    bundle = bundle_of_collection(config, launcher.instances, plan, files, samples=True)
    return await _collect(plan, files, config.public, bundle, display, with_mesh, _NEW_ROLLOUTS)


async def _with_own_mesh(config: MeshConfig, display: Display, kind: CollectionType) -> bool:
    instances = instances_of(config)
    if kind is _NEW_ROLLOUTS and (generation := Generation.needed_by(config, instances)):
        # There can be no plan until a server has given the tasks.
        keys = reached_from(generation.agent, instances)
        logs = RunFiles(output_of(config.settings)).logs
        async with started_servers(config, instances, keys, display, logs) as launcher:
            return await collect_on(launcher, config, display)
    plan = await kind.plan(config, instances)
    files = _files_of(plan)

    async def start_mesh_for(work: Work) -> None:
        async with started_servers(config, instances, plan.servers, display, files.logs) as launcher:
            await _on_launched_servers(launcher, plan, work)

    bundle = bundle_of_collection(config, instances, plan, files, samples=kind is _NEW_ROLLOUTS)
    return await _collect(plan, files, config.public, bundle, display, start_mesh_for, kind)


@contextlib.asynccontextmanager
async def started_servers(
    config: MeshConfig, instances: list[ServerInstance], keys: Iterable[str], display: Display, logs: Path
) -> AsyncIterator[Launcher]:
    started = list(keys)
    async with launcher_for(config)(config, instances, started, display.log_sink, logs, free_ports=True) as launcher:
        logger.info("Starting %s", ", ".join(started))
        yield launcher


async def _on_launched_servers(launcher: Launcher, plan: Plan, work: Work) -> None:
    from ng_core.client.mesh import Mesh  # While the servers do their own imports.

    async with contextlib.aclosing(Mesh(launcher.directory(*plan.called))) as mesh:
        await launcher.until_ready()
        await launcher.during(work(mesh))


async def _with_running_mesh(config: MeshConfig, display: Display, kind: CollectionType) -> bool:
    settings = config.settings
    async with contextlib.aclosing(client_of_head(settings)) as mesh:
        await find_head(mesh)
        if kind is _NEW_ROLLOUTS and (generation := Generation.needed_by(config, mesh.instances)):
            config = await generation.config_with_tasks(config, mesh, _folder_of(config))
        plan = await kind.plan(config, mesh.instances)
        plan.servers = await ready_servers(mesh, plan.servers, settings.startup_timeout)
        text = await mesh.call_head("/global_config_dict_yaml")
        public = read_yaml(text.encode(), Origin(), settings.max_body_bytes, 2 * settings.max_nesting).plain()
        if public.get("launcher") == "ray":
            mesh.unreachable_timeout += RAY_DETECTION_SECONDS
        files = _files_of(plan)
        with_mesh = partial(_on_one_version, mesh, plan, files, reloads=bool(public.get("reload")))
        bundle = bundle_of_collection(config, mesh.instances, plan, files, samples=kind is _NEW_ROLLOUTS)
        return await _collect(plan, files, public | config.public, bundle, display, with_mesh, kind)


async def _on_one_version(mesh: "Mesh", plan: Plan, files: RunFiles, work: Work, *, reloads: bool) -> None:
    """Do the work, and fail if a server's code or config has changed meanwhile."""
    changed: set[str] = set()

    async def look() -> None:
        with contextlib.suppress(MeshError):
            await mesh.refresh()
        changed.update(key for key, began in plan.servers.items() if mesh.book[key][0].fingerprint != began.fingerprint)
        if changed:
            files.mark_as_mixed(", ".join(sorted(changed)))

    async def watch() -> None:
        # An edit may be undone before the end, and the run may be stopped.
        while reloads:
            await asyncio.sleep(_POLL_SECONDS)
            await look()

    with alongside(watch()):
        await work(mesh)
    await look()
    if names := ", ".join(sorted(changed)):
        raise RunError(f"{names} changed during the run, which may hold two versions' rewards. {START_AGAIN}")


async def _collect(
    plan: Plan,
    files: RunFiles,
    public: Json,
    bundle: Bundle,
    display: Display,
    with_mesh: Callable[[Work], Awaitable[None]],
    kind: CollectionType,
) -> bool:
    scrub = display.log_sink.scrub
    experiment = plan.experiment(scrub)
    with files:
        continued = _continued_run(files, plan, experiment)
        resuming = continued is not None
        stored_experiment = continued.fingerprint.experiment if continued else {}
        record = plan.record(public, experiment.after(stored_experiment), scrub)
        record["provenance"] = continued_provenance(continued.provenance if continued else {}, bundle.provenance)
        record["input_copy"] = bundle.copy_of(plan.source) or (continued.input_copy if continued else None)
        collection = kind.collection(plan, files, display, resuming=resuming)
        tally = collection.tally

        def report() -> None:
            metrics = collection.metrics()
            display.summary(metrics, files)
            files.finish()
            files.save_metrics(metrics)

        async def work(mesh: "Mesh") -> None:
            await collection.prepare(mesh)
            check = InputCheck(
                mesh, plan.servers.values(), record["fingerprint"]["experiment"], outputs_of(files.rollouts)
            )
            held = HeldScores(check, files.save_record)
            try:
                await held.release()
            except InputsChanged as error:
                raise UsageError(str(error)) from None
            # Not sooner: a mesh that fails to start must not cost the run that +overwrite would replace.
            files.begin(record, afresh=not resuming)
            bundle.write(resuming=resuming)
            raise_open_file_limit()
            try:
                await collection.run(held)
            except asyncio.CancelledError:
                display.stopped()
                raise
            finally:
                report()

        if tally.scored == tally.expected:
            logger.info("Nothing to do: all %d rollouts are scored.", tally.scored)
            report()
            return True
        if tally.scored:
            logger.info("Resuming: %d of %d rollouts are scored.", tally.scored, tally.expected)
        await with_mesh(work)
    return tally.scored == tally.expected


def output_of(settings: Settings) -> Path:
    return settings.output_jsonl_fpath or settings.output_dir / "rollouts.jsonl"


def _folder_of(config: MeshConfig) -> Path:
    return output_of(config.settings).parent


def _files_of(plan: Plan) -> RunFiles:
    files = RunFiles(output_of(plan.settings))
    for path in files.paths:
        if os.path.exists(path) and os.path.exists(plan.source) and path.samefile(plan.source):
            raise UsageError(f"the output would overwrite the input, {path}; choose another +output_jsonl_fpath")
    return files


def _continued_run(files: RunFiles, plan: Plan, experiment: Fingerprint) -> RunRecord | None:
    """The run on disk, if this one continues it. If it can't, and that one holds work, it is refused."""
    settings = plan.settings
    if settings.overwrite or not files.existed:
        return None
    if (saved := files.saved_record()) is None:
        reasons = [f"{files.run} is missing, so it is unknown how it was made"]
    else:
        reasons = differences(saved, plan, experiment)
        if not settings.resume_from_cache:
            reasons.append("resume_from_cache is false")
    if reasons and files.holds_work():
        listed = "".join(f"\n  {reason}" for reason in reasons)
        raise UsageError(f"{files.rollouts} holds a run that this one can't continue:{listed}\n{START_AGAIN}")
    return None if reasons else saved


async def find_head(mesh: "Mesh") -> None:
    deadline = time.monotonic() + _HEAD_PATIENCE
    while True:
        try:
            return await mesh.refresh()
        except MeshError as error:
            if error.type != ErrorType.UNREACHABLE:
                raise UsageError(str(error)) from None
            if time.monotonic() > deadline:
                fix = 'Start one with ng_run, or pass "+config_paths=[...]" to have one started for this run.'
                raise UsageError(f"no mesh is running at {mesh.head_url}. {fix}") from None
        await asyncio.sleep(_POLL_SECONDS)


async def ready_servers(mesh: "Mesh", keys: Iterable[str], timeout: float) -> dict[str, ServerInstance]:
    """Wait for these servers of a running mesh, and return what each says of itself."""
    deadline = time.monotonic() + timeout
    needed = list(keys)
    announced = False
    while waiting := {
        i.process_name for i in mesh.instances if i.process_name in needed and i.status != "ready" and not i.external
    }:
        if time.monotonic() > deadline:
            raise RunError(f"not ready within startup_timeout: {', '.join(sorted(waiting))}")
        if not announced:
            announced = True
            logger.info("Waiting for %s", ", ".join(sorted(waiting)))
        await asyncio.sleep(_POLL_SECONDS)
        await mesh.refresh()
    # Under ng_serve, a server's own report says what it really runs.
    return {key: mesh.book[key][0] for key in needed}
