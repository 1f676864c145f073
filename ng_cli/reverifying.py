"""`ng_reverify`: score saved rollouts again, and show what has changed."""

from pathlib import Path

from ng_cli.collecting import TerminalDisplay
from ng_cli.console import Terminal
from ng_cli.reviewing import reverify_by_step
from ng_core.config.load import MeshConfig
from rollmesh.collect.reverify import reverify
from rollmesh.review.source import is_from_training


async def reverify_and_compare(source: Path, config: MeshConfig, terminal: Terminal) -> int:
    if is_from_training(source):
        return await reverify_by_step(source, config, terminal)
    all_scored, comparison = await reverify(source, config, TerminalDisplay(terminal))
    rows: list[tuple[str, object]] = list(comparison.counts.items())
    if both := comparison.scored_by_both:
        means = f"{comparison.old_total / both:.3f} -> {comparison.new_total / both:.3f}"
        rows.append(("Mean, where both scored", means))
    terminal.say(f"\nCompared with {source}:")
    terminal.table(("", ""), rows, header=False)
    if comparison.largest_changes:
        terminal.say("")
        changes = [
            (change.task, change.repeat, f"{change.old_reward:g}", f"{change.new_reward:g}", change.last_message)
            for change in comparison.largest_changes
        ]
        terminal.table(("Task", "Rollout", "Was", "Now", "Last message"), changes)
    return 0 if all_scored else 1
