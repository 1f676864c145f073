"""`ng_train`: start a trainer with the servers that it reaches, follow its run, and stop them."""

import asyncio
import contextlib
import logging
from typing import TYPE_CHECKING

from ng_cli.console import Terminal
from ng_core.client.addresses import reached_from
from ng_core.config.dump import to_yaml
from ng_core.config.load import MeshConfig
from ng_core.jsontext import Json
from ng_core.protocol.errors import MeshError, ResumableError, RunError, UsageError
from rollmesh.launch.choice import launcher_for
from rollmesh.launch.layout import instances_of
from rollmesh.launch.local import Launcher

if TYPE_CHECKING:
    from ng_core.client.mesh import Mesh

logger = logging.getLogger(__name__)
_POLL_SECONDS = 0.25
_ENDINGS = ("done", "stopped", "failed")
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


async def train(config: MeshConfig, terminal: Terminal) -> int:
    trainers = [spec for spec in config.servers.values() if spec.kind == "trainer_server"]
    if len(trainers) != 1:
        problem = f"{len(trainers)} trainers" if trainers else "no trainer; add configs/train.yaml to +config_paths"
        raise UsageError(f"the config has {problem}")
    key, instances = trainers[0].key, instances_of(config)
    keys, folder = reached_from(key, instances), getattr(trainers[0].valid, "folder", config.settings.output_dir)
    # Users who give feedback must find the servers at their configured ports.
    free = not getattr(trainers[0].valid, "feedback", None)
    async with launcher_for(config)(config, instances, keys, terminal, folder / "logs", free_ports=free) as launcher:
        logger.info("Starting %s", ", ".join(keys))
        status = await follow(config, key, launcher, terminal)
    return conclude(status, config, key, terminal)


async def follow(config: MeshConfig, key: str, launcher: Launcher, terminal: Terminal) -> Json:
    """Show a trainer's run until it ends, and return its last status. Cancelling this saves the run first."""
    from ng_core.client.mesh import Mesh

    trainer = config.servers[key].valid
    folder = getattr(trainer, "folder", config.settings.output_dir)
    async with contextlib.aclosing(Mesh(launcher.directory(key))) as mesh:
        table = _Table(mesh, key, terminal, _EMBODIED_COLUMNS if getattr(trainer, "embodied", None) else _COLUMNS)
        try:
            await launcher.during(
                table.follow(until=("syncing", "sampling", "paused", "validating", "updating", *_ENDINGS))
            )
            if table.status["state"] not in _ENDINGS:
                terminal.say(f"The trainer is at {mesh.book[key][0].url}, and writes to {folder}")
                policy = mesh.book[config.servers[key].references[0]][0].url
                if not getattr(trainer, "feedback", None):
                    terminal.say(f"The policy is at {policy}")
                else:
                    terminal.say(f"Ask for completions at {policy}/v1, and report on them to the trainer's /feedback")
                (folder / "run_config.yaml").write_text(to_yaml(config.public), "utf-8", "backslashreplace")
                await launcher.during(table.follow(until=_ENDINGS))
        except asyncio.CancelledError:
            if table.status.get("step") == 0:  # The first step may have ended since the last look.
                await launcher.during(table.look())
            if table.status.get("step"):
                logger.warning("Saving the last finished step. Press Ctrl-C again to stop at once.")
                await launcher.during(mesh.call(key, "/stop", b"{}"))
                await launcher.during(table.follow(until=_ENDINGS))
            terminal.note(f"Stopped. {terminal.how_to_resume}", "yellow")
            raise
    return table.status


def conclude(status: Json, config: MeshConfig, key: str, terminal: Terminal) -> int:
    if error := status["error"]:
        if error["type"] == "bad_config":
            raise UsageError(error["message"])
        if status["checkpoint"]:
            raise ResumableError(f"{error['message']}\nThe last checkpoint is {status['checkpoint']}.")
        raise RunError(error["message"])
    if status["state"] == "stopped":
        terminal.say(f"Stopped after step {status['step']}. {terminal.how_to_resume}")
        return 1
    is_check = getattr(config.servers[key].valid, "check", False)
    terminal.say("The check has passed." if is_check else f"Done. The model is in {status['folder']}/final")
    return 0


class _Table:
    """A line for each row of metrics as it comes, and below them what the trainer is doing."""

    def __init__(self, mesh: "Mesh", key: str, terminal: Terminal, columns: tuple[tuple[str, str, str], ...]) -> None:
        self._mesh, self._key, self._terminal, self._columns = mesh, key, terminal, columns
        self._shown: list[Json] = []
        self.status: Json = {}

    async def follow(self, until: tuple[str, ...]) -> None:
        with self._terminal.err.status("starting") as spinner:
            while True:
                if status := await self.look():
                    if status["state"] in until:
                        return
                    spinner.update(f"{status['state']}; {status['step']} of {status['max_steps']} steps done")
                await asyncio.sleep(_POLL_SECONDS)

    async def look(self) -> Json | None:
        """None if the trainer has died, and the launcher is starting it again."""
        try:
            self.status = await self._mesh.call_json(self._key, "/status")
        except MeshError as error:
            if not error.retryable:
                raise
            return None
        self._show(self.status["metrics"])
        return self.status

    def _show(self, rows: list[Json]) -> None:
        if rows and not self._shown:
            self._terminal.say("".join(f"{heading:>10}" for heading, _, _ in self._columns))
        for row in (row for row in rows if row not in self._shown):
            values = row | {"failed": row.get("val_failed"), "step_seconds": row.get("val_seconds")}
            values["success_rate"] = row.get("val_success_rate")
            values = values if "val_reward_mean" in row else row
            cells = ("" if values.get(name) is None else format(values[name], form) for _, name, form in self._columns)
            self._terminal.say("".join(f"{cell:>10}" for cell in cells))
        self._shown = rows or self._shown
