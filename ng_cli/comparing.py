"""`ng_compare`: the paired difference between two runs, as a table or as JSON."""

import json
from pathlib import Path

from ng_cli.console import Terminal
from ng_core.config.load import MeshConfig
from ng_core.config.settings import Settings
from ng_core.protocol.errors import UsageError
from ng_core.statistics import PairedDifference
from rollmesh.results.comparison import Comparison, compare_runs
from rollmesh.results.held_out import ComparedFile
from rollmesh.results.slices import label_of


def compare_and_report(paths: list[str], config: MeshConfig) -> int:
    settings = config.settings
    terminal = Terminal(config.scrub, settings.log_level, how_to_resume="")
    try:
        if len(paths) != 2:
            raise UsageError(f"name two runs, not {len(paths)}, as in: ng_compare before.jsonl after.jsonl")
        comparison = compare_runs(Path(paths[0]), Path(paths[1]), settings)
    except UsageError as error:
        terminal.note(f"error: {error}", "red")
        return 2
    as_json = settings.compare.format == "json"
    # With JSON, stdout has nothing else.
    tell = terminal.note if as_json else terminal.say
    tell(f"A: {_described(comparison.a)}")
    tell(f"B: {_described(comparison.b)}")
    if as_json:
        print(json.dumps(comparison.to_json(), indent=2))
    else:
        _show_table(comparison, settings, terminal)
    for note in comparison.notes:
        tell(note)
    return 0


def _described(file: ComparedFile) -> str:
    return f"{file.path} (held-out tasks at step {file.validation['step']})" if file.validation else str(file.path)


def _show_table(comparison: Comparison, settings: Settings, terminal: Terminal) -> None:
    terminal.say(f"Metric: {settings.compare.metric}\n")
    rows = [("(all)" if group is None else label_of(group), *_cells(paired)) for group, paired in comparison.groups]
    terminal.table((terminal.clean(settings.by or ""), "Tasks", "A", "B", "B - A", "Error", "95% interval"), rows)


def _cells(paired: PairedDifference) -> list[str]:
    figures = [str(paired.tasks), f"{paired.mean_a:.3f}", f"{paired.mean_b:.3f}", f"{paired.difference:+.3f}"]
    if paired.interval is None:
        return [*figures, "-", "-"]
    low, high = paired.interval
    return [*figures, f"{paired.stderr:.3f}", f"{low:+.3f} to {high:+.3f}"]
