"""Re-scoring: a collection whose episodes come from an earlier one.

Tasks are read from the dataset again, and only `response` and `termination` from the saved lines. In those lines
nothing tells the old verifier's fields from the task's own.
"""

import asyncio
import contextlib
import dataclasses
import hashlib
import heapq
import logging
import os
from array import array
from collections import Counter
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from ng_core.client.directory import ServerInstance, reached_from
from ng_core.config.load import MeshConfig
from ng_core.config.settings import POLICY_VARIABLES, Settings
from ng_core.datasets.reader import Row
from ng_core.fingerprint import Fingerprint
from ng_core.jsontext import Json
from ng_core.protocol.apis.bodies import without
from ng_core.protocol.apis.sampling import SAMPLING
from ng_core.protocol.body import ErrorReply
from ng_core.protocol.error_types import ErrorType
from ng_core.protocol.errors import MeshError, UsageError
from ng_core.protocol.failure import Progress
from ng_core.protocol.responses import Response, without_nulls
from ng_core.routing import MULTI_TASK_AGENT
from ng_core.scrubbing import Scrubber
from rollmesh.collect.collection import Collection
from rollmesh.collect.collector import CollectionType, collect
from rollmesh.collect.display import Display
from rollmesh.collect.files import Index, RunFiles, index_of
from rollmesh.collect.plan import READING_SETTINGS, Plan, RunRecord, make_plan
from rollmesh.collect.verifiers import COLLECT_AGAIN, refuse_session_state, verifier_of
from rollmesh.results.names import stem_of
from rollmesh.results.saved_rollouts import SavedRollouts
from rollmesh.used_settings import typed_settings

if TYPE_CHECKING:
    from ng_core.client.mesh import Mesh

logger = logging.getLogger(__name__)
_CHANGES_SHOWN = 10
# After the key of a policy in a record, if that key now names a judge.
_SAMPLED = " (when it sampled)"


class Change(NamedTuple):
    task: int
    repeat: int
    old_reward: float
    new_reward: float
    last_message: str


class Comparison(NamedTuple):
    """The new rewards against the earlier run's."""

    counts: Counter[str]
    # The sums of the rewards of the rollouts that both runs scored.
    old_total: float
    new_total: float
    largest_changes: list[Change]

    @property
    def scored_by_both(self) -> int:
        return self.counts.total() - self.counts["Had failed"]


async def reverify(source: Path, config: MeshConfig, display: Display) -> tuple[bool, Comparison]:
    """Return whether every rollout is scored, and what has changed."""
    # A file's settings are for collecting, and the run may have overridden them.
    typed = typed_settings(config)
    with contextlib.ExitStack() as stack:
        earlier = EarlierRun(source, config.settings, stack)
        await earlier.index()
        target = output_for(source, config)
        if set(map(os.path.realpath, earlier.files.paths)) & set(map(os.path.realpath, RunFiles(target).paths)):
            raise UsageError(f"the output would overwrite the run in {source}; choose another +output_jsonl_fpath")
        rescoring = CollectionType(
            plan=partial(_plan, earlier, typed | {"output_jsonl_fpath": target}),
            collection=partial(Reverification, earlier),
        )
        all_scored = await collect(config, display, rescoring)
        rescored = stack.enter_context(SavedRollouts(target, config.settings))
        return all_scored, await _compare(earlier, rescored, display.log_sink.scrub)


def output_for(source: Path, config: MeshConfig) -> Path:
    named: Path | None = typed_settings(config).get("output_jsonl_fpath")
    return named or source.with_name(f"{stem_of(source)}_{config.settings.review_name or 'reverified'}.jsonl")


class EarlierRun:
    def __init__(self, source: Path, settings: Settings, stack: contextlib.ExitStack) -> None:
        self._scored = stack.enter_context(SavedRollouts(source, settings))
        self.files = RunFiles(source)
        try:
            if record := self.files.saved_record():
                self.made = record.fingerprint
                self.settings = _settings_in(record)
                self.policies = _policies_in(record)
                # Where each rollout's line starts, among the scored and among the failures.
                self._offsets = {self._scored: array("q", [-1]) * (self.made.tasks * self.made.num_repeats)}
        except (UsageError, ValueError, MemoryError, OverflowError):
            raise UsageError(f"{self.files.run} is damaged, or from a newer Rollmesh") from None
        if not record:
            raise UsageError(f"{self.files.run} is missing. It names the tasks of {source}, so keep the two together")
        if any(k.endswith(".implementation") and v == "solver_judge" for k, v in self.made.experiment.items()):
            raise UsageError(f"{source} is from a solver_judge, whose response only picks an answer. {COLLECT_AGAIN}")
        if self.files.failures.exists():
            failed = stack.enter_context(SavedRollouts(self.files.failures, settings, failures=True))
            self._offsets[failed] = self._offsets[self._scored][:]

    async def index(self) -> None:
        digest = hashlib.sha256()
        for saved, offsets in self._offsets.items():
            digest.update(hashlib.file_digest(saved.file, "sha256").digest())
            for number, offset, record in saved:
                try:
                    if offsets[place := self._place(index_of(record))] >= 0 and saved is self._scored:
                        raise IndexError
                except (LookupError, TypeError):
                    raise UsageError(f"{saved.path}: line {number} is no rollout of this run, or repeats one") from None
                offsets[place] = offset
                if number % 256 == 0:
                    await asyncio.sleep(0)  # Lets Ctrl-C through.
        self.digest = digest.hexdigest()[:16]

    def record(self, index: Index) -> Json | None:
        """The rollout's scored line, else its newest failure."""
        place = self._place(index)
        return next((saved.at(at[place]) for saved, at in self._offsets.items() if at[place] >= 0), None)

    def was_scored(self, index: Index) -> bool:
        return self._offsets[self._scored][self._place(index)] >= 0

    def _place(self, index: Index) -> int:
        if min(index) < 0 or index[1] >= self.made.num_repeats:
            raise IndexError(index)
        return index[0] * self.made.num_repeats + index[1]


def _settings_in(record: RunRecord) -> Json:
    """What makes the same requests of the same dataset again."""
    made = record.fingerprint.experiment
    prefix = "responses_create_params."
    saved = record.dataset_options().model_dump() | {name: made.get(name) for name in ("agent_name", "seed")}
    saved |= {"input_jsonl_fpath": record.input, "num_repeats": record.fingerprint.num_repeats}
    saved["responses_create_params"] = {k.removeprefix(prefix): v for k, v in made.items() if k.startswith(prefix)}
    valid = Settings.model_validate(without_nulls(saved))
    return {name: getattr(valid, name) for name in saved}


def _policies_in(record: RunRecord) -> Json:
    """The parts of the config that say which models sampled the responses."""
    references = (value for name, value in record.fingerprint.experiment.items() if name.endswith(".model_server"))
    keys = {reference.get("name") for reference in references if isinstance(reference, dict)}
    sampled = {f"{key}{_SAMPLED}" for key in keys} & record.config.keys()
    as_judges = {key.removesuffix(_SAMPLED): record.config[key] for key in sampled}
    return {key: block for key, block in record.config.items() if key in keys or key in POLICY_VARIABLES} | as_judges


@dataclasses.dataclass
class Replan(Plan):
    earlier_digest: str = ""
    policies: Json = dataclasses.field(default_factory=dict)
    # Each agent's verifier.
    verifiers: dict[str, str] = dataclasses.field(default_factory=dict)
    changed_tasks: set[int] = dataclasses.field(default_factory=set)

    def experiment(self, scrub: Scrubber) -> Fingerprint:
        own = super().experiment(scrub)
        saved = {"saved rollouts (SHA-256)": self.earlier_digest}
        return Fingerprint(values=own.values | saved, chosen=own.chosen | saved)

    def record(self, public_config: Json, experiment: Json, scrub: Scrubber) -> Json:
        reading = {name: getattr(self.settings, name) for name in READING_SETTINGS}
        config = {key: block for key, block in public_config.items() if key not in POLICY_VARIABLES}
        config |= {key + _SAMPLED if key in self.servers else key: block for key, block in self.policies.items()}
        return super().record(config | reading, experiment, scrub)


async def _plan(earlier: EarlierRun, typed: Json, config: MeshConfig, instances: list[ServerInstance]) -> Plan:
    by_key = {instance.process_name: instance for instance in instances}
    update = dict(earlier.settings)
    if (agent := update["agent_name"]) not in by_key:
        # One agent may have been renamed, but the only one that is left must not get the others' rows.
        mixed = earlier.made.experiment.get(f"{agent}.implementation", MULTI_TASK_AGENT) == MULTI_TASK_AGENT
        update["agent_name"] = MULTI_TASK_AGENT if mixed else config.settings.agent_name
    update |= typed
    update["limit"] = min(typed.get("limit") or earlier.made.tasks, earlier.made.tasks)
    if os.path.isabs(tasks := update["input_jsonl_fpath"] or "") and not os.path.exists(tasks):
        raise UsageError(f"the run's tasks were in {tasks}, which is gone; name that dataset with +input_jsonl_fpath")
    plan = await make_plan(dataclasses.replace(config, settings=config.settings.model_copy(update=update)), instances)
    if os.path.exists(plan.source) and earlier.files.rollouts.samefile(plan.source):
        raise UsageError("input_jsonl_fpath names the dataset of tasks, not the saved rollouts; leave it out")
    if plan.tasks < update["limit"]:
        raise UsageError(f"{plan.source} has {plan.tasks} rows, but the run covers {earlier.made.tasks}")
    if changed := set(earlier.made.changed_rows(plan.digests)):
        logger.warning("%d rows of %s have changed since the run", len(changed), plan.source)
    verifiers = {key: verifier_of(by_key[key], by_key) for key in plan.tasks_by_agent}
    # Not the policy, unless it is the judge too.
    keys = [*verifiers, *(key for verifier in verifiers.values() for key in reached_from(verifier, instances))]
    plan.servers = {key: by_key[key] for key in keys}
    return Replan(
        **vars(plan),
        earlier_digest=earlier.digest,
        policies=earlier.policies,
        verifiers=verifiers,
        changed_tasks=changed,
    )


class Reverification(Collection):
    only_verifies = True
    plan: Replan

    def __init__(self, earlier: EarlierRun, plan: Plan, files: RunFiles, display: Display, *, resuming: bool) -> None:
        super().__init__(plan, files, display, resuming=resuming)
        self._earlier = earlier

    async def prepare(self, mesh: "Mesh") -> None:
        await refuse_session_state(mesh, self.plan.verifiers.values())
        await super().prepare(mesh)

    def _is_settled(self, index: Index, row: Row) -> bool:
        if self.tally.is_scored(index) or (record := self._earlier.record(index)) is None:
            return True
        if not self._earlier.was_scored(index) and not record.keys() >= {"response", "termination"}:
            error = ErrorReply.model_validate(record).error.as_error()  # Its episode never ended.
        elif row.data and not self._answers(record, index[0], row.data):
            error = MeshError(
                ErrorType.TASK_CHANGED, "the saved response may answer another prompt than this row has now"
            )
        else:
            return False
        self._failed(index, row, error)
        return True

    def _answers(self, record: Json, task: int, row: Json) -> bool:
        """A gold answer may have been mended. A failure's line has no request to compare."""
        request = row["responses_create_params"] | self._overrides
        if task not in self.plan.changed_tasks:
            return True
        saved = record.get("responses_create_params") or {}
        # An agent that writes its own calls may have chosen other sampling.
        chosen = SAMPLING if "last_call" in record["response"] else ()
        return without(saved, *chosen) == without(request, *chosen)

    def _kept(self, index: Index, earlier_failure: Json | None) -> Progress:
        record = self._earlier.record(index)
        assert record
        return Progress(response=record["response"], termination=record.get("termination", "unknown"), verify_only=True)


async def _compare(earlier: EarlierRun, rescored: SavedRollouts, scrub: Scrubber) -> Comparison:
    counts = Counter(dict.fromkeys(("Higher", "Lower", "Same"), 0))
    before = after = 0.0
    largest: list[tuple[float, int, int, float, float, str]] = []
    for number, _, record in rescored:
        index = index_of(record)
        new = record["reward"]
        if not earlier.was_scored(index):
            counts["Had failed"] += 1
            continue
        old = (earlier.record(index) or {})["reward"]
        counts["Higher" if new > old else "Lower" if new < old else "Same"] += 1
        before += old
        after += new
        if new != old:
            said = " ".join(scrub(Response.model_validate(record["response"]).final_text).split())
            change = (-abs(new - old), *index, old, new, said if len(said) <= 80 else f"...{said[-77:]}")
            largest = heapq.nsmallest(_CHANGES_SHOWN, [*largest, change])
        if number % 256 == 0:
            await asyncio.sleep(0)
    listed = [Change(task, repeat, old, new, text) for _, task, repeat, old, new, text in largest]
    return Comparison(counts, before, after, listed)
