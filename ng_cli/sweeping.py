"""`ng_sweep`: each run as its own command shows it, and then a table of all."""

from pathlib import Path

from ng_cli.collecting import TerminalDisplay
from ng_cli.command_line import CommandLine
from ng_cli.console import Terminal
from ng_cli.training import TrainingTable
from ng_core.config.load import MeshConfig, load_config
from rollmesh.sweeping.grid import as_text, split_arguments
from rollmesh.sweeping.plan import SweepPlan, plan_sweep
from rollmesh.sweeping.record import SweepRun
from rollmesh.sweeping.runner import run_sweep
from rollmesh.training import trainer_of

_DEFAULT_FOLDER = Path("results", "sweep")
# Each column's heading, metric and format. One that no run has a value for is left out.
_COLUMNS = (
    ("Steps", "step", "d"),
    ("Reward", "reward_mean", ".3f"),
    ("Loss", "loss", ".3g"),
    ("Held-out loss", "val_loss", ".3g"),
    ("Held out", "val_reward_mean", ".3f"),
    ("+/-", "val_reward_stderr", ".3f"),
    ("Scored", "scored", "d"),
    ("Failed", "failed", "d"),
    ("Mean reward", "mean_reward", ".3f"),
    ("+/-", "mean_reward_stderr", ".3f"),
)


def plan_of(line: CommandLine) -> SweepPlan:
    shared, grid = split_arguments(line.overrides)
    return plan_sweep(grid, lambda own: load_config([*shared, *own]), _DEFAULT_FOLDER)


async def sweep(plan: SweepPlan, _: MeshConfig, terminal: Terminal) -> int:
    runs = await run_sweep(plan, _SweepTable(plan.folder, terminal))
    return 0 if all(run.status == "done" for run in runs) else 1


class _SweepTable:
    def __init__(self, folder: Path, terminal: Terminal) -> None:
        self._folder = folder
        self._terminal = terminal

    def starting(self, run: SweepRun, number: int, count: int) -> None:
        self._terminal.say(f"\nRun {number} of {count}: {run.name}")

    def of_training(self, config: MeshConfig) -> TrainingTable:
        return TrainingTable(config, trainer_of(config), self._terminal)

    def of_collection(self) -> TerminalDisplay:
        return TerminalDisplay(self._terminal)

    def table(self, runs: list[SweepRun]) -> None:
        keys = list(runs[0].overrides)
        columns = [column for column in _COLUMNS if any(run.metrics.get(column[1]) is not None for run in runs)]
        rows = []
        for run in runs:
            values = [as_text(run.overrides[key]) for key in keys]
            figures = [_figure(run.metrics.get(metric), form) for _, metric, form in columns]
            rows.append([*values, run.status, *figures, run.name])
        self._terminal.say("")
        self._terminal.table(
            [*map(self._terminal.clean, keys), "Status", *(name for name, _, _ in columns), "Folder"], rows
        )
        for run in runs:
            if run.error:
                self._terminal.say(f"{run.name}: {run.error}")
        self._terminal.say(f"The runs are in {self._folder}")


def _figure(value: float | None, form: str) -> str:
    return "-" if value is None else format(value, form)
