"""`ng_audit`, and `ng_reverify` on a training run: a table by step, and what it shows."""

from pathlib import Path

from ng_cli.collecting import TerminalDisplay
from ng_cli.console import Terminal
from ng_core.config.load import MeshConfig
from ng_core.jsontext import Json
from rollmesh.review.auditing import Auditing
from rollmesh.review.rescoring import Rescoring
from rollmesh.review.reviewing import Reviewed, review
from rollmesh.review.source import Source


async def reverify_by_step(path: Path, config: MeshConfig, terminal: Terminal) -> int:
    reviewed = await review(Source.at(path), Rescoring(config), config, TerminalDisplay(terminal))
    rows = [
        {
            "Rollouts": row["count"],
            "Old reward": _number(row["old_reward_mean"]),
            "New reward": _number(row["new_reward_mean"]),
            "Lower": _percent(row["lower_share"]),
            "Higher": _percent(row["higher_share"]),
        }
        for row in reviewed.metrics
    ]
    _table_by_step(reviewed, rows, terminal)
    record = reviewed.record
    step = record["first_lower_step"]
    if step is None:
        terminal.say("No rollout scores lower now." if reviewed.is_complete else "None of these scores lower now.")
    elif len(reviewed.metrics) > 1:
        where = f"at step {step}" if record["first_lower_split"] == "train" else f"in the validation of step {step}"
        terminal.say(f"The old verifier first gave too much {where}.")
    _say_rise(record["rise"], "of the rollouts score lower", terminal)
    return _conclude(reviewed, terminal)


async def audit_by_step(path: Path, config: MeshConfig, terminal: Terminal) -> int:
    reviewed = await review(Source.at(path), Auditing(config), config, TerminalDisplay(terminal))
    terminal.say(f"{reviewed.record['title']}\n")
    rows = [
        {"Answered": row["count"], "Tasks": row["tasks"], "Yes": _share(row), "Unclear": row["unclear"]}
        for row in reviewed.metrics
    ]
    _table_by_step(reviewed, rows, terminal)
    _say_rise(reviewed.record["rise"], "of the answers are yes", terminal)
    if any(row["tasks"] == 1 for row in reviewed.metrics):
        terminal.say("A share has no error where its rollouts are all of one task.")
    if any(row["unclear"] for row in reviewed.metrics):
        terminal.say("An unclear answer is neither yes nor no, or was cut off. It counts in no share.")
    return _conclude(reviewed, terminal)


def _table_by_step(reviewed: Reviewed, rows: list[Json], terminal: Terminal) -> None:
    whole_rows = []
    for metrics, row in zip(reviewed.metrics, rows, strict=True):
        place = {"Step": metrics["step"], "Split": metrics["split"]} if metrics["split"] else {}
        missing = {} if reviewed.is_complete else {"Missing": metrics["missing"]}
        whole_rows.append(place | row | missing)
    terminal.table(list(whole_rows[0]), [list(row.values()) for row in whole_rows])
    terminal.say("")


def _say_rise(rise: Json | None, what: str, terminal: Terminal) -> None:
    if rise:
        shares = f"{_percent(rise['share_from'])} {what}, against {_percent(rise['share_before'])} before"
        terminal.say(f"From step {rise['step']} on, {shares}.")


def _conclude(reviewed: Reviewed, terminal: Terminal) -> int:
    rows: list[tuple[str, object]] = []
    for key, usage in reviewed.record["models"].items():
        cost = "unknown" if usage["cost"] is None else f"${usage['cost']:,.4f}"
        rows.append((key, f"{usage['input_tokens']:,} tokens in, {usage['output_tokens']:,} out, cost {cost}"))
    rows += [("Metrics", reviewed.paths.metrics), ("Rollouts", reviewed.paths.rollouts)]
    if failed := reviewed.record["failed"]:
        rows.append(("Failures", f"{failed}, in {reviewed.paths.failures}"))
    terminal.table(("", ""), rows, header=False)
    return 0 if reviewed.is_complete else 1


def _share(row: Json) -> str:
    error = row["yes_share_stderr"]
    return _number(row["yes_share"]) + ("" if error is None else f" +/- {error:.3f}")


def _number(value: float | None) -> str:
    return "-" if value is None else f"{value:.3f}"


def _percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.1%}"
