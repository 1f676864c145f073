"""Score a training run's saved rollouts with a changed verifier, and find the step from which the old one erred."""

import math
from collections.abc import Iterable, Iterator
from statistics import fmean

from ng_core.client.directory import ServerInstance, reached_from
from ng_core.client.runner import Runner
from ng_core.config.load import MeshConfig
from ng_core.datasets.options import DatasetOptions
from ng_core.jsontext import Json
from ng_core.protocol.errors import UsageError, did_you_mean
from ng_core.protocol.failure import Progress
from ng_core.protocol.rows import keep_aside
from rollmesh.collect.verifiers import COLLECT_AGAIN, refuse_session_state, verifier_of
from rollmesh.results.rows import at
from rollmesh.review.onset import rise_in
from rollmesh.review.saved_task import task_in
from rollmesh.review.source import StepFile
from rollmesh.used_settings import typed_settings

# A verifier that adds the same parts in another order has not changed its mind.
_TOLERANCE = 1e-9
_CARRIED_OVER = ("advantage", "agent_ref", "source", "_ng_task_index", "_ng_rollout_index")


class Rescoring:
    kind = "reverify"
    title = "Scored again"
    default_name = "reverified"

    def __init__(self, config: MeshConfig) -> None:
        # A config file's values for these are meant for collecting or training.
        typed = typed_settings(config)
        for name in sorted(typed.keys() & {"input_jsonl_fpath", *DatasetOptions.model_fields}):
            raise UsageError(f"{name} does not apply to a training run, whose tasks come from its saved rollouts")
        if "by" in typed:
            raise UsageError("by slices a collection's summary; a training run's changes are shown by step")
        self._limit = typed.get("limit")
        self._chosen_agent = typed.get("agent_name")
        self.decisive: Json = {"agent_name": self._chosen_agent}
        self.called: list[str] = []
        # For each agent that played, the one that scores its rollouts now.
        self._agents: dict[str, str] = {}
        self._verifiers: list[str] = []

    def choose(self, file: StepFile, rollouts: Iterator[tuple[str, Json]]) -> Iterable[str]:
        keys = []
        for key, record in rollouts:
            if record.keys() >= {"solvers", "picked"}:
                problem = "is from a solver_judge, whose response only picks an answer"
                raise UsageError(f"{file.path} {problem}. {COLLECT_AGAIN}")
            self._agents[_player_of(record)] = ""
            keys.append(key)
        return keys[: self._limit]

    def servers(self, instances: list[ServerInstance]) -> list[str]:
        by_key = {instance.process_name: instance for instance in instances}
        agents = [key for key, server in by_key.items() if server.server_type == "responses_api_agents"]
        self._agents = {player: self._agent_for(player, agents) for player in self._agents}
        callers = list(dict.fromkeys(self._agents.values()))
        self._verifiers = [verifier_of(by_key[key], by_key) for key in callers]
        self.called = [*callers, *self._verifiers]
        # Not the policy, unless it is the judge too.
        reached = [key for verifier in self._verifiers for key in reached_from(verifier, instances)]
        return list(dict.fromkeys([*callers, *reached]))

    async def prepare(self, runner: Runner) -> None:
        await refuse_session_state(runner.mesh, self._verifiers)

    async def review(self, runner: Runner, record: Json) -> Json:
        task = task_in(record)
        kept = Progress(response=record["response"], termination=record.get("termination", "unknown"), verify_only=True)
        row = task | await runner.run(self._agents[_player_of(record)], task, kept=kept)
        added = {"old_reward": record["reward"]} | {name: record[name] for name in _CARRIED_OVER if name in record}
        for name in sorted(row.keys() & added.keys()):
            # A column that the task has back from there needs no second copy.
            if row.get(f"input_{name}", ...) != row[name]:
                keep_aside(row, name)
        return row | added

    def metrics(self, rows: Iterator[Json]) -> Json:
        pairs = [(row["old_reward"], row["reward"]) for row in rows]
        changes = [new - old for old, new in pairs if not math.isclose(new, old, rel_tol=_TOLERANCE, abs_tol=1e-12)]
        count = len(pairs)
        return {
            "count": count,
            "old_reward_mean": fmean(old for old, _ in pairs) if count else None,
            "new_reward_mean": fmean(new for _, new in pairs) if count else None,
            "lower_share": sum(change < 0 for change in changes) / count if count else None,
            "higher_share": sum(change > 0 for change in changes) / count if count else None,
        }

    def findings(self, metrics: list[Json]) -> Json:
        lowered = [row for row in metrics if row["lower_share"]]
        # Only a training step's rewards were learnt from.
        first = next((row for row in lowered if row["split"] == "train"), lowered[0] if lowered else {})
        return {
            "first_lower_step": first.get("step"),
            "first_lower_split": first.get("split"),
            "rise": rise_in(metrics, "lower_share"),
        }

    def _agent_for(self, player: str, agents: list[str]) -> str:
        if self._chosen_agent and len(self._agents) > 1:
            fix = "Leave out agent_name, and give a config that has them all"
            raise UsageError(f"several agents played in this run: {', '.join(self._agents)}. {fix}")
        wanted: str = self._chosen_agent or player
        if wanted in agents:
            return wanted
        # One agent may have been renamed, but the only one that is left must not get the others' rollouts.
        if not self._chosen_agent and len(agents) == len(self._agents) == 1:
            return agents[0]
        hint = did_you_mean(wanted, agents)
        raise UsageError(f"the config has no agent '{wanted}' to score the run's rollouts{hint}")


def _player_of(record: Json) -> str:
    return str(at(record, "agent_ref", "name") or record.get("source") or "")
