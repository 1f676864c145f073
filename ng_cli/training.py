"""`ng_train`: a training run as a table that grows, with what the trainer is doing below it."""

import contextlib
from collections.abc import Callable, Iterator

from ng_cli.console import Terminal
from ng_core.config.load import MeshConfig
from ng_core.config.servers import ServerSpec
from ng_core.jsontext import Json
from ng_core.protocol.training import TrainerStatus
from rollmesh import training

# Each column's heading, metric and format.
_COLUMNS = (
    ("Step", "step", "d"),
    ("Reward", "reward_mean", ".3f"),
    ("Held out", "val_reward_mean", ".3f"),
    ("Failed", "failed", "d"),
    ("Tokens", "sampled_tokens_mean", ".1f"),
    ("Entropy", "entropy", ".3f"),
    ("Gradient", "grad_norm", ".3g"),
    ("Logp diff", "logprob_abs_diff", ".1e"),
    ("Age", "age_max", "d"),
    ("Seconds", "step_seconds", ".1f"),
)
# A simulator's episodes have no tokens.
_EMBODIED_COLUMNS = (*_COLUMNS[:4], ("Success", "success_rate", ".2f"), *_COLUMNS[5:])
_SUPERVISED_COLUMNS = (
    ("Step", "step", "d"),
    ("Epoch", "epoch", ".2f"),
    ("Loss", "loss", ".4f"),
    ("Val loss", "val_loss", ".4f"),
    ("Held out", "val_reward_mean", ".3f"),
    ("Tokens", "trained_tokens", "d"),
    ("Gradient", "grad_norm", ".3g"),
    ("Seconds", "step_seconds", ".1f"),
)
# A validation's row has these columns' values under other names.
_VALIDATION_NAMES = {"failed": "val_failed", "step_seconds": "val_seconds", "success_rate": "val_success_rate"}


async def train(config: MeshConfig, terminal: Terminal) -> int:
    table = TrainingTable(config, training.trainer_of(config), terminal)
    status = await training.train(config, table)
    table.conclude(status)
    return 1 if status.state == "stopped" else 0


class TrainingTable:
    def __init__(self, config: MeshConfig, trainer: ServerSpec, terminal: Terminal) -> None:
        self._terminal = terminal
        self._setup = trainer.valid.training_setup()
        self._folder = training.folder_of(trainer, config)
        self._columns: tuple[tuple[str, str, str], ...] = _COLUMNS
        if self._setup.is_embodied:
            self._columns = _EMBODIED_COLUMNS
        elif self._setup.is_supervised:
            self._columns = _SUPERVISED_COLUMNS
        self._has_headings = False

    @property
    def log_sink(self) -> Terminal:
        return self._terminal

    @contextlib.contextmanager
    def trainer_status(self) -> Iterator[Callable[[TrainerStatus], None]]:
        with self._terminal.err.status("starting") as spinner:

            def show(status: TrainerStatus) -> None:
                spinner.update(f"{status.state}; {status.step} of {status.max_steps} steps done")

            yield show

    def trainer_ready(self, trainer_url: str, policy_url: str) -> None:
        self._terminal.say(f"The trainer is at {trainer_url}, and writes to {self._folder}")
        if self._setup.takes_feedback:
            self._terminal.say(f"Ask for completions at {policy_url}/v1, and report on them to the trainer's /feedback")
        else:
            self._terminal.say(f"The policy is at {policy_url}")

    def metrics_row(self, row: Json) -> None:
        if not self._has_headings:
            self._has_headings = True
            self._say_cells([heading for heading, _, _ in self._columns])
        if "val_seconds" in row:
            row = row | {name: row.get(validation_name) for name, validation_name in _VALIDATION_NAMES.items()}
        self._say_cells(["" if row.get(name) is None else format(row[name], form) for _, name, form in self._columns])

    def stopped(self) -> None:
        self._terminal.note(f"Stopped. {self._terminal.how_to_resume}", "yellow")

    def conclude(self, status: TrainerStatus) -> None:
        if status.state == "stopped":
            self._terminal.say(f"Stopped after step {status.step}. {self._terminal.how_to_resume}")
        elif self._setup.only_checks:
            self._terminal.say("The check has passed.")
        else:
            self._terminal.say(f"Done. The model is in {status.folder}/final")
            if status.best_checkpoint and status.best_checkpoint != status.checkpoint:
                self._terminal.say(f"An earlier step validated best, or as well: {status.best_checkpoint}")

    def _say_cells(self, cells: list[str]) -> None:
        self._terminal.say("".join(f"{cell:>10}" for cell in cells))
