"""A tool call that a very small model learns in minutes: ask for the weather in the city where someone is."""

import random
from collections.abc import Iterator

from pydantic import BaseModel

from ng_core import Environment, Response, Verdict, tool

NAMES = ("Ann", "Ben", "Bob", "Dan", "Eva", "Jim", "Kim", "Leo", "Max", "Mia", "Sam", "Tom")
CITIES = ("Berlin", "Boston", "Chicago", "Delhi", "Dublin", "London", "Madrid", "Paris", "Rome", "Tokyo")
_COUNTS = {"validation": 64, "train": 1024}


class Task(BaseModel):
    city: str


class WeatherCall(Environment[Task]):
    asked_for: str | None = None

    @classmethod
    def generate_tasks(cls, config: object, split: str) -> Iterator[dict[str, str]]:
        chance = random.Random(0)
        tasks: dict[str, str] = {}
        while len(tasks) < sum(_COUNTS.values()):
            places = list(zip(chance.sample(NAMES, 3), chance.sample(CITIES, 3), strict=True))
            facts = " ".join(f"{name} is in {city}." for name, city in places)
            name, city = chance.choice(places)
            tasks[f"{facts} What is the weather where {name} is?"] = city
        rows = [{"prompt": prompt, "city": city} for prompt, city in tasks.items()]
        held_out = _COUNTS["validation"]
        yield from rows[:held_out] if split == "validation" else rows[held_out:]

    @tool
    def get_weather(self, city: str) -> str:
        """Get the weather in a city."""
        self.asked_for = city
        # Or asking for all three cities would win.
        self.end_episode()
        return "sunny"

    def verify(self, response: Response) -> Verdict:
        return Verdict(reward=float(self.asked_for == self.task.city), called=self.asked_for is not None)
