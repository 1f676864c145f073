"""`rollmesh.compare`: the paired difference between two runs."""

import logging
import os
from collections.abc import Sequence
from typing import Any

from pydantic import ValidationError

from ng_core.config.settings import Settings
from ng_core.jsontext import Json
from ng_core.protocol.errors import UsageError, describe_invalid
from rollmesh.api.loading import Evaluation, TrainingRun, path_of
from rollmesh.results.comparison import compare_runs

logger = logging.getLogger(__name__)

Run = str | os.PathLike[str] | Evaluation | TrainingRun


def compare(
    a: Run,
    b: Run,
    *,
    by: str | None = None,
    metric: str = "reward",
    step: int | Sequence[int] | None = None,
    max_body_bytes: int = Settings.model_fields["max_body_bytes"].default,
) -> list[Json]:
    """Return dicts with `group`, `tasks`, `difference` (B less A) and `stderr`: for all tasks, then for each slice.

    The first has None as its `group`. Whatever was left out, such as failed rollouts, is logged as a warning.

    Args:
        a: A rollouts file, a training run's folder or one of its validation files, or a result from Python.
        b: The run to compare it with.
        by: The column whose values are the slices, such as `difficulty` or `meta.level`.
        metric: `reward`, a part of the reward, or a numeric field of the verdict.
        step: For training runs, the step whose validation is compared, or one for each. Default: the last they share.
        max_body_bytes: The runs' own setting, if they raised it.
    """
    given: dict[str, Any] = {"by": by, "compare": {"metric": metric, "step": step}, "max_body_bytes": max_body_bytes}
    try:
        settings = Settings.model_validate(given)
    except ValidationError as error:
        raise UsageError(describe_invalid(error)) from None
    comparison = compare_runs(path_of(a), path_of(b), settings)
    for name, file in (("A", comparison.a), ("B", comparison.b)):
        logger.info("%s is %s", name, file.path)
    for note in comparison.notes:
        logger.warning("%s", note)
    return comparison.to_json()
