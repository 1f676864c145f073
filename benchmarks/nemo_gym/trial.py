"""One server's trial: `ng_collect_rollouts` on its own config, with recorded replies in place of a model."""

import json
import math
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from benchmarks.nemo_gym.recordings import PARAMS, Recording, examples_in, recordings_in
from ng_core.config.nemo_gym.package import Package
from ng_core.jsontext import Json
from resources_servers.nemo_gym.catalogue import Entry, configs_of

_SECONDS = 900
_EXAMPLES = 5


@dataclass
class Outcome:
    server: str
    config: str
    started: bool = False
    is_sandboxed: bool = False
    # Why it did not start, or why its first failed rollout failed.
    problem: str = ""
    models: tuple[str, ...] = ()
    # Of its example rows.
    rollouts: int = 0
    scored: int = 0
    # Of the rollouts that NeMo Gym has recorded: how many there are, and how many got their reward again.
    recorded: int = 0
    same: int = 0
    have_no_task: int = 0
    # The recordings lack a judge's replies, so rewards that depend on one say nothing.
    asked_judge: bool = False

    @property
    def runs(self) -> bool:
        """A server may refuse the reply of the stand-in for its judge."""
        return self.scored > 0 or self.asked_judge

    @property
    def replays(self) -> bool:
        return 0 < self.same == self.recorded and not self.asked_judge


def try_server(package: Package, server: str, folder: Path) -> Outcome:
    entries = configs_of(package, server)
    usable = [entry for entry in entries if not entry.obstacle]
    if not usable:
        return Outcome(server, entries[0].path, problem=entries[0].obstacle or "")
    recordings = recordings_in(package.server_folder(server))
    recorded_agents = {recording.agent for recording in recordings}
    entry = next((entry for entry in usable if recorded_agents & set(entry.agents)), usable[0])
    agent = next((agent for agent in entry.agents if agent in recorded_agents), entry.agents[0])
    played = recordings if any(each.is_an_example for each in recordings) else recordings + _unrecorded(package, server)
    output = _collect(package, entry, agent, played, folder)

    outcome = Outcome(server, entry.path, is_sandboxed=entry.is_sandboxed, models=entry.models)
    rewards = {row["_ng_task_index"]: row["reward"] for row in _lines(folder / "out.jsonl")}
    errors = {row["_ng_task_index"]: row["error"]["message"] for row in _lines(folder / "out_failures.jsonl")}
    examples = [index for index, each in enumerate(played) if each.is_an_example] or range(len(played))
    outcome.started = bool(rewards or errors)
    first_error = next((errors[index] for index in examples if index in errors), "")
    outcome.problem = first_error if outcome.started else _last_error(output)
    outcome.rollouts = len(examples)
    outcome.scored = len(rewards.keys() & examples)
    outcome.recorded = len(recordings)
    outcome.have_no_task = sum(not each.is_an_example for each in recordings)
    outcome.same = sum(math.isclose(reward, played[index].reward, abs_tol=1e-9) for index, reward in rewards.items())
    outcome.asked_judge = (folder / "judge_was_asked").exists()
    return outcome


def _unrecorded(package: Package, server: str) -> list[Recording]:
    return [Recording(row, [], math.nan) for row in examples_in(package.server_folder(server))[:_EXAMPLES]]


def _collect(package: Package, entry: Entry, agent: str, played: list[Recording], folder: Path) -> str:
    folder.mkdir(parents=True)
    rows = [each.row | {PARAMS: each.row[PARAMS] | {"user": str(number)}} for number, each in enumerate(played)]
    (folder / "in.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (folder / "turns.json").write_text(json.dumps([each.turns for each in played]))
    model = {"entrypoint": str(Path(__file__).with_name("replay_model.py")), "turns_file": "turns.json"}
    models = {key: {"responses_api_models": {"replay": model}} for key in entry.models}
    (folder / "models.yaml").write_text(json.dumps(models))
    command = [
        str(Path(sys.executable).with_name("ng_collect_rollouts")),
        f"+config_paths=[{entry.path},models.yaml]",
        f"+nemo_gym_python={package.python}",
        f"+agent_name={agent}",
        "+input_jsonl_fpath=in.jsonl",
        "+output_jsonl_fpath=out.jsonl",
        "+max_attempts=1",
        f"+startup_timeout={_SECONDS // 2}",
    ]
    with (folder / "command.log").open("w") as log:
        subprocess.run(command, cwd=folder, stdin=subprocess.DEVNULL, stdout=log, stderr=log, timeout=_SECONDS)
    return (folder / "command.log").read_text()


def _lines(file: Path) -> list[Json]:
    return [json.loads(line) for line in file.read_bytes().splitlines()] if file.exists() else []


def _last_error(output: str) -> str:
    errors = re.findall(r"^error: (.*)", output, re.MULTILINE)
    return errors[-1] if errors else output.strip().rpartition("\n")[2]
