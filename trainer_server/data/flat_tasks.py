"""The tasks whose last group had nothing to teach, as when it was always or never solved. No I/O."""

import random

from ng_core.jsontext import Json


class FlatTasks:
    """When the turn of such a task comes, it is taken with the probability `rate`."""

    def __init__(self, rate: float, seed: int, state: Json) -> None:
        self._rate = rate
        self._seed = seed
        self._by_source: dict[str, set[int]] = {source: set(tasks) for source, tasks in state.items()}

    def __len__(self) -> int:
        return sum(map(len, self._by_source.values()))

    def note(self, source: str, task: int, *, is_flat: bool) -> None:
        tasks = self._by_source.setdefault(source, set())
        if is_flat:
            tasks.add(task)
        else:
            tasks.discard(task)

    def passes_over(self, source: str, task: int, draw: int) -> bool:
        if task not in self._by_source.get(source, ()):
            return False
        # Seeded by the draw, so that there is no random state to save.
        return random.Random(f"{self._seed} {source} flat {draw}").random() >= self._rate

    def state(self) -> Json:
        return {source: sorted(tasks) for source, tasks in self._by_source.items()}
