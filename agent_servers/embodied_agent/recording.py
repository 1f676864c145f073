"""What a rollout in a simulator leaves behind: its scores and its transitions."""

from collections.abc import Iterator
from statistics import fmean

import numpy

from ng_core.jsontext import Json
from ng_core.protocol.arrays import Array, Arrays
from ng_core.protocol.episode import Bulk, BulkArray, BulkRows, Episode, Trajectory, Transitions
from ng_core.protocol.errors import bad_request

_OUTCOME = ("reward", "steps", "terminated", "truncated", "success")
# A chunk's share of these is a few numbers. All other arrays are bulk.
_SMALL = {*_OUTCOME, "state", "action", "logprob", "value", "final_value", "env"}


class Recording:
    """A step is kept as it came, a row for each running environment, and is sorted by environment only at the end."""

    def __init__(self, num_envs: int, limit: int | None, for_training: bool) -> None:
        self.limit = limit
        self._for_training = for_training
        self.instruction = ""
        self._running = numpy.arange(num_envs)
        self.num_envs = num_envs
        self._steps: list[Arrays] = []
        self._versions: set[int] = set()

    def wants_actions(self, values: Array) -> int:
        """How many environments go on. `values` are those of the latest observations."""
        count = len(self._running)
        if self._steps:
            last = self._steps[-1]
            last["final_value"][last["truncated"]] = values[count:]
            if len(self._steps) == self.limit:
                cut = ~(last["terminated"] | last["truncated"])
                last["final_value"][cut] = values[:count][cut]
                last["truncated"][cut] = True
                return 0
        return count

    def add(self, seen: Arrays, chosen: Arrays, result: Arrays) -> None:
        count = len(self._running)
        self._versions.add(int(chosen.pop("version")[0]))
        step = {name: array[:count] for name, array in (seen | chosen).items()} if self._for_training else {}
        step |= {name: result[name] for name in _OUTCOME}
        self._steps.append(step | {"env": self._running, "final_value": numpy.zeros(count, numpy.float32)})
        if self.limit is None:
            self._running = self._running[~(result["terminated"] | result["truncated"])]

    def summary(self) -> Json:
        """Of each environment's first episode. Later ones would count short episodes more often than long ones."""
        episodes = list(map(_first_episode, self._by_env(_OUTCOME)))
        returns = [float(episode["reward"].sum()) for episode in episodes]
        metrics = {"episode_steps": fmean(int(episode["steps"].sum()) for episode in episodes)}
        if max(successes := [int(episode["success"][-1]) for episode in episodes]) >= 0:
            metrics["success_rate"] = fmean(success == 1 for success in successes)
        termination = "completed" if all(episode["terminated"][-1] for episode in episodes) else "max_steps"
        scores = {"reward": fmean(returns), "returns": returns, "metrics": metrics}
        return {"response": {"output": []}, "termination": termination, **scores}

    def rewards_over_time(self, fps: int) -> Json:
        """What each chunk paid the first environment, and when that chunk ends in its video."""
        episode = next(self._by_env(_OUTCOME))
        return {"seconds": (episode["steps"].cumsum() / fps).round(3).tolist(), "rewards": episode["reward"].tolist()}

    @property
    def bulk_names(self) -> list[str]:
        return [name for name in self._steps[0] if name not in _SMALL]

    def episode(self, bulk_under: str | None) -> Episode:
        """Each environment has a role of its own, so that a group holds trajectories that began alike.

        Given a rollout's id, it leaves out the bulk, which `bulk_rows` then gives.
        """
        left_out = {"env", *(self.bulk_names if bulk_under else ())}
        trajectories = []
        for index, arrays in enumerate(self._by_env(tuple(self._steps[0].keys() - left_out))):
            bulk = self._bulk(bulk_under, len(arrays["reward"])) if bulk_under else None
            payload = Transitions.of(arrays, self.instruction, sorted(self._versions), bulk)
            reward = float(_first_episode(arrays)["reward"].sum())
            trajectories.append(Trajectory(role=f"env_{index}", reward=reward, payload=payload))
        return Episode(trajectories=trajectories)

    def bulk_rows(self, wanted: BulkRows) -> bytes:
        """An environment takes part in every step until it drops out, so its rows are those of the first steps."""
        steps = self._steps[wanted.first : wanted.first + wanted.count]
        if wanted.name not in self.bulk_names or len(steps) < wanted.count or wanted.trajectory not in steps[-1]["env"]:
            raise bad_request(f"trajectory {wanted.trajectory} has no such rows of '{wanted.name}'")
        return b"".join(step[wanted.name][step["env"].searchsorted(wanted.trajectory)].tobytes() for step in steps)

    def forget(self) -> None:
        """Free the frames now. A traceback may keep this object until a garbage collection, which is rare."""
        self._steps.clear()

    def _bulk(self, rollout: str, length: int) -> Bulk:
        first = {name: self._steps[0][name] for name in self.bulk_names}
        arrays = {name: BulkArray(dtype=one.dtype.name, shape=[length, *one.shape[1:]]) for name, one in first.items()}
        return Bulk(rollout=rollout, arrays=arrays)

    def _by_env(self, names: tuple[str, ...]) -> Iterator[Arrays]:
        table = {name: numpy.concatenate([step[name] for step in self._steps]) for name in (*names, "env")}
        for index in range(self.num_envs):
            rows = numpy.flatnonzero(table["env"] == index)
            yield {name: table[name][rows] for name in names}


def _first_episode(arrays: Arrays) -> Arrays:
    length = (arrays["terminated"] | arrays["truncated"]).argmax() + 1
    return {name: array[:length] for name, array in arrays.items()}
