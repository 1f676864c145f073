"""Choose a collection's tasks by their pass rates. The rows are read again from its dataset, as they stand there."""

import contextlib
import copy
import hashlib
import os
from array import array
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path

from ng_core.config.load import MeshConfig
from ng_core.config.tree import map_leaves
from ng_core.datasets.media import has_input_image
from ng_core.datasets.reader import Row, picture_folder, read_records
from ng_core.datasets.shards import is_pattern
from ng_core.datasets.tasks import PARAMS, normalise
from ng_core.jsontext import Json, dumps
from ng_core.pictures import Picture
from ng_core.protocol.errors import RunError, UsageError
from rollmesh.collect.files import RunFiles
from rollmesh.results.rows import PASS, failure_of, reward_or_part
from rollmesh.results.saved_rollouts import SavedRollouts
from rollmesh.used_settings import typed_settings

# An end such as `1 - 0.9` misses 0.1 by a rounding error. Two real pass rates differ by far more.
_TOLERANCE = 1e-9
# Only its column's type says that an answer is a decimal, and JSON has no such type.
_IS_DECIMAL = "expected_answer_is_decimal"


class TaskChoice:
    """It holds two counts for each task, and no row."""

    def __init__(self, saved: SavedRollouts, config: MeshConfig, target: Path) -> None:
        self._target = target
        self._saved = saved
        self._settings = config.settings
        self._options = config.settings.export
        self._pass_reward = PASS if config.settings.pass_reward is None else config.settings.pass_reward
        files = RunFiles(saved.path)
        if not files.run.exists():
            fix = "Tasks are chosen from what ng_collect_rollouts wrote, so keep the two files together"
            raise UsageError(f"{files.run} is missing, and it names the dataset of {saved.path}. {fix}")
        try:
            record = files.saved_record()
            assert record
            # A row without a prompt was scored only if its agent needs none.
            self._reading = record.dataset_options().with_optional_prompt()
        except (UsageError, ValueError):
            raise UsageError(f"{files.run} is damaged, or from a newer Rollmesh") from None
        self._made = record.fingerprint
        self._dataset = typed_settings(config).get("input_jsonl_fpath") or _found(record.input, saved.path.parent)
        self._scored = array("I", [0]) * self._made.tasks
        self._passed = array("I", [0]) * self._made.tasks
        self.counts: Counter[str] = Counter({"Rollouts": 0, "Tasks": self._made.tasks})

    def rows(self) -> Iterator[Json | None]:
        """Yield None for a line that gives nothing, so that the writer can be interrupted."""
        yield from self._count_passes()
        tasks = 0
        for task, (line, original, row) in enumerate(islice(self._dataset_rows(), self._made.tasks)):
            tasks += 1
            if self._scored[task] and not self._made.has_row(task, row):
                fix = "Name the run's dataset with +input_jsonl_fpath, or score the run again with ng_reverify"
                raise UsageError(f"{self._dataset}: line {line} is not the row that the run scored there. {fix}")
            outcome = self._outcome_of(task)
            self.counts[outcome] += 1
            yield original if outcome == "Written" else None
        if tasks < self._made.tasks:
            raise UsageError(f"{self._dataset} has {tasks} rows, but the run covers {self._made.tasks}")
        if not self.counts["Written"]:
            counts = "".join(f"\n  {name}: {count}" for name, count in self.counts.items())
            hint = f"A rollout passes with {self._pass_reward:g} (pass_reward)."
            if self._made.num_repeats == 1:
                hint += " With one rollout of each task, a pass rate is 0 or 1: collect with +num_repeats=8."
            raise RunError(f"there is nothing to export{counts}\n{hint}")

    def replaceable_lines(self) -> Callable[[bytes], bool]:
        """Return a test for the lines of an earlier choice. They are the dataset's, so replacing them loses nothing."""
        if os.path.exists(self._dataset) and self._target.samefile(self._dataset):
            raise UsageError(f"{self._target} is the dataset of the run; choose another +output_jsonl_fpath")
        digests = {_digest(dumps(original) + b"\n") for _, original, _ in self._dataset_rows()}
        return lambda line: _digest(line) in digests

    def _count_passes(self) -> Iterator[None]:
        part = self._options.part
        parts_seen: set[str] = set()
        for line, _, record in self._saved:
            task = record.get("_ng_task_index")
            if not (isinstance(task, int) and 0 <= task < self._made.tasks):
                raise UsageError(f"{self._saved.path}: line {line} is no rollout of this run")
            self.counts["Rollouts"] += 1
            if isinstance(parts := record.get("rewards"), dict):
                parts_seen.update(parts)
            value = reward_or_part(record, part)
            if failure_of(record):
                self.counts["Rollouts marked as failed"] += 1
            elif value is None:
                self.counts[f"Rollouts without the part {part}"] += 1
            else:
                self._scored[task] += 1
                self._passed[task] += value >= self._pass_reward
            yield None
        if part is not None and part not in parts_seen:
            known = ", ".join(sorted(parts_seen))[:200] or "none"
            raise UsageError(f"export.part: no reward in {self._saved.path} has the part '{part}'; there are: {known}")

    def _outcome_of(self, task: int) -> str:
        if not self._scored[task]:
            return "No scored rollout"
        lowest, highest = self._options.pass_rate or (0, 1)
        rate = self._passed[task] / self._scored[task]
        if rate < lowest - _TOLERANCE:
            return f"Pass rate below {lowest:g}"
        if rate > highest + _TOLERANCE:
            return f"Pass rate above {highest:g}"
        return "Written"

    def _dataset_rows(self) -> Iterator[tuple[int, Json | None, Row]]:
        """Yield each row's line, the row as the dataset has it, and the row as the collector read it."""
        max_nesting = self._settings.max_nesting
        limits = {"max_row_bytes": self._settings.max_body_bytes, "max_nesting": max_nesting}
        folder = picture_folder(self._dataset)
        for line, original in read_records(self._dataset, self._reading, **limits):
            try:
                if not isinstance(original, dict):
                    raise ValueError(original)
                task = normalise(copy.deepcopy(original), self._reading, max_nesting, folder)
            except ValueError as error:
                yield line, None, Row(line, None, str(error))
                continue
            if task.get(_IS_DECIMAL):
                original[_IS_DECIMAL] = True
            if folder and folder.absolute() != self._target.parent.absolute() and has_input_image(task[PARAMS]):
                original = _with_absolute_pictures(original, folder)
            yield line, original, Row(line, task, None)


def _with_absolute_pictures(row: Json, folder: Path) -> Json:
    """A picture's file is looked for beside the dataset that names it, and the new one is elsewhere."""

    def located(_: object, value: object) -> object:
        if isinstance(value, str) and os.path.isfile(file := os.path.abspath(os.path.join(folder, value))):
            with contextlib.suppress(ValueError):
                Picture(Path(file))
                return file
        return value

    return dict(map_leaves(row, located))


def _found(dataset: str, folder: Path) -> str:
    """A dataset that lay beside the rollouts may have moved with them. Its rows are checked in any case."""
    if not os.path.isabs(dataset) or os.path.exists(dataset) or is_pattern(dataset):
        return dataset
    if (beside := folder / os.path.basename(dataset)).exists():
        return str(beside)
    raise UsageError(f"the run's tasks were in {dataset}, which is gone; name that dataset with +input_jsonl_fpath")


def _digest(line: bytes) -> bytes:
    return hashlib.blake2b(line, digest_size=16).digest()
