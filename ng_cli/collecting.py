"""`ng_collect_rollouts`: the collector with a progress bar and a closing summary."""

import contextlib
import time
from collections.abc import Callable, Iterator

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from ng_cli.console import Terminal
from ng_core.config.load import MeshConfig
from ng_core.jsontext import Json
from ng_core.protocol.usage import Usage
from rollmesh.collect import collector
from rollmesh.collect.files import RunFiles
from rollmesh.collect.tally import Tally
from rollmesh.results.slices import label_of
from rollmesh.tuning import tune_gc

_PLAIN_LINE_SECONDS = 10


async def collect(config: MeshConfig, terminal: Terminal) -> int:
    all_scored = await collector.collect(config, TerminalDisplay(terminal))
    return 0 if all_scored else 1


class TerminalDisplay:
    def __init__(self, terminal: Terminal) -> None:
        self._terminal = terminal

    @property
    def log_sink(self) -> Terminal:
        return self._terminal

    @contextlib.contextmanager
    def progress(self, tally: Tally) -> Iterator[Callable[[Usage], None]]:
        """Yields a function that redraws. Where stderr is no terminal, it prints a line now and then."""
        # Rollouts are about to start, and this process is the command's own.
        tune_gc()
        started = time.monotonic()
        scored_before = tally.scored
        next_line = started + _PLAIN_LINE_SECONDS
        columns = (
            BarColumn(bar_width=None),
            MofNCompleteColumn(),
            TextColumn("{task.description}"),
            TimeRemainingColumn(),
        )
        live = self._terminal.err.is_terminal
        with Progress(
            *columns, console=self._terminal.err, auto_refresh=False, transient=True, disable=not live
        ) as bar:
            task = bar.add_task("", total=tally.expected, completed=tally.scored)

            def redraw(usage: Usage) -> None:
                nonlocal next_line
                now = time.monotonic()
                done = tally.scored + len(tally.failures)
                rate = (tally.scored - scored_before) / max(now - started, 1e-3)
                state = (
                    f"{rate:.1f}/s reward {_number(tally.mean_reward)} failed {len(tally.failures)} "
                    f"tokens {usage.tokens:,} cost {_cost(usage.cost)}"
                )
                bar.update(task, completed=done, description=state, refresh=True)
                if not live and now >= next_line:
                    next_line = now + _PLAIN_LINE_SECONDS
                    self._terminal.note(f"{done}/{tally.expected} {state}")

            yield redraw

    def stopped(self) -> None:
        self._terminal.note(f"Stopped. {self._terminal.how_to_resume}", "yellow")

    def summary(self, metrics: Json, files: RunFiles) -> None:
        rows: list[tuple[str, object]] = [
            ("Agent", ", ".join(metrics["agents"])),
            *((name.capitalize(), metrics[name]) for name in ("expected", "scored", "failed")),
            *([("Not run", metrics["missing"])] if metrics["missing"] else []),
            ("Mean reward", _mean(metrics, with_error=True)),
            *((f"pass@{k}", _counted(own, "tasks")) for k, own in metrics["pass_at_k_statistics"].items()),
            *((name, _counted(own, "rollouts")) for name, own in metrics["metric_statistics"].items()),
            ("Endings", ", ".join(f"{count} {name}" for name, count in metrics["terminations"].items()) or "-"),
            ("Time", f"{metrics['times']['seconds']:.1f} s"),
        ]
        for key, usage in metrics["models"].items():
            tokens = f"{usage['input_tokens']:,} tokens in, {usage['output_tokens']:,} out"
            failed = f", {usage['failed_calls']:,} of {usage['calls']:,} calls failed" if usage["failed_calls"] else ""
            rows.append((key, f"{tokens}, cost {_cost(usage['cost'])}{failed}"))
        rows += [("Rollouts", files.rollouts), *([("Failures", files.failures)] if metrics["failed"] else [])]
        self._terminal.table(("", ""), rows, header=False)
        if len(agents := metrics["agents"]) > 1:
            self._terminal.say("")
            each = [(key, own["scored"], own["failed"], _mean(own, with_error=False)) for key, own in agents.items()]
            self._terminal.table(("Agent", "Scored", "Failed", "Mean reward"), each)
        if "by" in metrics:
            self._show_slices(metrics["by"])
        if causes := metrics["failure_causes"]:
            self._terminal.say("")
            rows_of_causes = [(c["count"], c["server"] or "input", c["type"], c["message"]) for c in causes]
            self._terminal.table(("Failed", "Where", "Cause", "First message"), rows_of_causes)

    def _show_slices(self, by: Json) -> None:
        if problem := by.get("problem"):
            self._terminal.note(f"No slices: {problem}. Run the same command with another +by.", "yellow")
            return
        rows: list[tuple[object, ...]] = []
        for group in by["groups"]:
            reward = _with_error(group["mean_reward"], group["mean_reward_stderr"])
            rows.append((label_of(group["group"]), group["tasks"], "reward", reward, group["scored"]))
            for name, own in group["metric_statistics"].items():
                rows.append(("", "", name, _with_error(own["mean"], own["stderr"]), own["count"]))
        self._terminal.say("")
        self._terminal.table((self._terminal.clean(by["column"]), "Tasks", "Metric", "Mean", "Rollouts"), rows)
        if by["without_value"]:
            self._terminal.say(f"Rollouts in no slice, for lack of '{by['column']}': {by['without_value']}")


def _counted(statistics: Json, unit: str) -> str:
    return f"{_with_error(statistics['mean'], statistics['stderr'])} ({unit}: {statistics['count']})"


def _with_error(mean: float, error: float | None) -> str:
    return _number(mean) if error is None else f"{mean:.3f} +/- {error:.3f}"


def _mean(metrics: Json, *, with_error: bool) -> str:
    mean = _number(metrics["mean_reward"])
    error = metrics["mean_reward_stderr"]
    if bounds := metrics.get("mean_reward_range"):
        return f"{mean} of those scored; {bounds[0]:.3f} to {bounds[1]:.3f} with the failed ones"
    return f"{mean} +/- {error:.3f}" if with_error and error is not None else mean


def _number(value: float | None) -> str:
    return "-" if value is None else f"{value:.3f}"


def _cost(cost: float | None) -> str:
    return "unknown" if cost is None else f"${cost:,.2f}" if cost >= 1 or not cost else f"${cost:.4f}"
