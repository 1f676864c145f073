"""Which file stands for a run in a comparison. For a training run it is one whole validation, and nothing else."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from ng_core.jsontext import Json
from ng_core.protocol.errors import UsageError
from rollmesh.results.names import EPISODES_FILE
from rollmesh.results.rows import parse


class ComparedFile(NamedTuple):
    path: Path
    # For a validation: its line of `metrics.jsonl`.
    validation: Json | None = None


def files_to_compare(a: Path, b: Path, step: int | Sequence[int] | None) -> list[ComparedFile]:
    """`step` is for both runs, or has one for each. Without it, training runs meet at the last step that both have."""
    steps = [step, step] if step is None or isinstance(step, int) else list(step)
    if len(steps) != 2:
        raise UsageError("the step must be one number, or a list of two: one for A and one for B")
    choices = [_validations_of(a), _validations_of(b)]
    trained = [validations for validations in choices if validations is not None]
    if step is not None and not trained:
        raise UsageError("a step is for training runs, and neither of these is one")
    if step is None and trained:
        common = set.intersection(*map(set, trained))
        if not common and (a.is_dir() or b.is_dir()):
            listed = " and ".join(map(_listed, trained))
            raise UsageError(f"the runs have validations at different steps, {listed}; name one for each, as in [8,16]")
        steps = [max(common or validations or [0]) for validations in choices]
    return [_file_of(*run) for run in zip((a, b), choices, steps, strict=True)]


def refuse_partial(file: ComparedFile, saved: int) -> None:
    """The saved part of a validation is its first tasks, so its mean is not the run's."""
    if file.validation and saved != (scored := file.validation["val_scored"]):
        raise UsageError(
            f"{file.path} holds {saved} of the {scored} rollouts that its validation scored, so it would give a wrong "
            "figure. Earlier releases saved only the first save_episodes. Evaluate the checkpoint with "
            "ng_collect_rollouts and compare that"
        )


def _validations_of(path: Path) -> dict[int, ComparedFile] | None:
    """Return the validations that a path offers by their steps, or None for a collection."""
    if not path.exists():
        raise UsageError(f"{path}: no such file or folder")
    if (path / "metrics.jsonl").is_file():
        if validations := _validations_in(path):
            return validations
        raise UsageError(f"{path} has no validation yet, and runs are compared only on held-out tasks")
    real = path.resolve()
    name = EPISODES_FILE.fullmatch(real.name)
    if not (name and real.parent.name == "episodes"):
        return None
    folder = real.parent.parent
    if name[1] == "step":
        raise UsageError(f"{path} holds training tasks. Name the run's folder, or a validation_N.jsonl of it")
    step = int(name[2])
    if found := _validations_in(folder).get(step):
        return {step: ComparedFile(path, found.validation)}
    raise UsageError(f"{folder / 'metrics.jsonl'} has no validation at step {step}, so {path} may be incomplete")


def _validations_in(folder: Path) -> dict[int, ComparedFile]:
    validations = {}
    try:
        with (folder / "metrics.jsonl").open("rb") as lines:
            for row in filter(None, map(parse, lines)):
                if isinstance(step := row.get("step"), int) and row.get("val_scored"):
                    validations[step] = ComparedFile(folder / "episodes" / f"validation_{step}.jsonl", row)
    except OSError as error:
        raise UsageError(f"can't read {error.filename}, which lists the run's validations: {error.strerror}") from None
    return validations


def _file_of(path: Path, validations: dict[int, ComparedFile] | None, step: int | None) -> ComparedFile:
    if validations is None:
        if path.is_dir() and not (path / "rollouts.jsonl").is_file():
            raise UsageError(f"{path} has neither a training run's metrics.jsonl nor a rollouts.jsonl; name a file")
        return ComparedFile(path / "rollouts.jsonl" if path.is_dir() else path)
    if step is None or step not in validations:
        raise UsageError(f"{path} has no validation at step {step}; it has {_listed(validations)}")
    file = validations[step]
    if not file.path.exists():
        raise UsageError(f"{file.path} is missing. It has been deleted, or the run had save_episodes: 0")
    return file


def _listed(validations: dict[int, ComparedFile]) -> str:
    steps = [str(step) for step in sorted(validations)]
    return "[" + ", ".join(steps if len(steps) <= 12 else [*steps[:6], "...", *steps[-6:]]) + "]"
