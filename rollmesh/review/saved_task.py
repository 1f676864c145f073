"""The task in a line that a trainer has saved, without what the old verifier wrote there. No I/O.

A line has the task's columns first, and from `response` on what the rollout, its verifier and the trainer added. So a
run needs no dataset to be scored again, which it may never have had, if its tasks were generated.
"""

from ng_core.jsontext import Json
from ng_core.protocol.rows import OUTPUT_FIELDS

_REQUEST = "responses_create_params"
# The trainer sets these last. Each stays in the place of a column that had its name.
_OF_THE_TRAINER = frozenset({"agent_ref", "source", "advantage"})
_NEVER_OF_THE_TASK = OUTPUT_FIELDS | _OF_THE_TRAINER | {"_ng_timings"}


def task_in(record: Json) -> Json:
    if not _is_in_trainers_order(record):
        return {name: value for name, value in record.items() if name not in _NEVER_OF_THE_TASK | {"rewards"}}
    names = list(record)
    first_added = min(names.index(name) for name in OUTPUT_FIELDS & record.keys())
    task = {name: record[name] for name in names[:first_added] if name not in _NEVER_OF_THE_TASK}
    for name in [*names[first_added:], "episode"]:
        # A column that was always called `input_<name>` looks like one that was kept aside, so both stay.
        if name not in OUTPUT_FIELDS and (spare := _last_kept_aside(record, name)):
            task[name] = record[spare]
    return task | {_REQUEST: record[_REQUEST]}


def _last_kept_aside(record: Json, name: str) -> str | None:
    spare = name
    while f"input_{spare}" in record:
        spare = f"input_{spare}"
    return None if spare == name else spare


def _is_in_trainers_order(record: Json) -> bool:
    """A tool may have sorted the keys since, and then their order says nothing."""
    names = list(record)
    return "_ng_task_index" in names and names.index("response") < names.index("reward") < names.index("_ng_task_index")
