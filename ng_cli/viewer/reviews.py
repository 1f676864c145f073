"""What the page plots of a review."""

from ng_cli.viewer.records import as_lists, curves_of
from ng_cli.viewer.run import Review
from ng_core.jsontext import Json
from rollmesh.results.rows import at, number

KINDS = ("reverify", "audit")
_SPLITS = ("train", "validation")


def describe_review(key: str, review: Review) -> Json:
    rows = review.metric_rows()
    record = review.record
    # The review of a collection has one row, which has no step.
    whole = next((row for row in rows if row.get("step") is None), {})
    rise = {name: number(at(record, "rise", name)) for name in ("step", "share_before", "share_from")}
    return {
        "key": key,
        "name": key.partition("/")[2],
        "kind": record["kind"],
        "title": str(record.get("title")),
        "curves": {split: as_lists(curves_of(row for row in rows if row.get("split") == split)) for split in _SPLITS},
        "yes_share": number(whole.get("yes_share")),
        "yes_share_stderr": number(whole.get("yes_share_stderr")),
        "rise": None if rise["step"] is None else rise,
    } | {name: number(record.get(name)) for name in ("reviewed", "expected", "first_lower_step")}
