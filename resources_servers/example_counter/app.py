"""An environment with state: the reward depends on what the tools did, not on what the model says."""

from pydantic import BaseModel

from ng_core import Environment, Response, Verdict, tool


class Task(BaseModel):
    initial_count: int = 0
    expected_count: int


class Counter(Environment[Task]):
    count: int = 0

    def setup(self) -> None:
        self.count = self.task.initial_count

    @tool
    def increment_counter(self, count: int) -> dict[str, bool]:
        """Add `count` to the counter."""
        self.count += count
        return {"success": True}

    @tool
    def get_counter_value(self) -> dict[str, int]:
        """Read the counter."""
        return {"count": self.count}

    def verify(self, response: Response) -> Verdict:
        return Verdict(reward=float(self.count == self.task.expected_count), final_count=self.count)
