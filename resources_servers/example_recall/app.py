"""A conversation of two turns that a very small model learns in minutes: hear two facts, and later give one back."""

import random
import re
from collections.abc import Iterator
from itertools import combinations, permutations, product

from pydantic import BaseModel, Field

from ng_core import Environment, EnvironmentConfig, Response

NAMES = ("Ben", "Bob", "Dan", "Eva", "Jim", "Kim", "Leo", "Max", "Mia", "Sam", "Tom", "Zoe")
PETS = ("dog", "cat", "horse", "fish")
_ANY_NAME = re.compile(rf"\b({'|'.join(NAMES)})\b")
_HELD_OUT = 128
# Without an example, a small model hardly ever ends a reply within a few tokens.
_PROMPT = [
    {"role": "system", "content": "Reply in one word."},
    {"role": "user", "content": "My duck is Ann. My goat is Ned."},
    {"role": "assistant", "content": "OK"},
    {"role": "user", "content": "Who is my duck?"},
    {"role": "assistant", "content": "Ann"},
]


class RecallConfig(EnvironmentConfig):
    seed: int = Field(default=0, description="Chooses the held-out tasks, and the order of all.")


class Task(BaseModel):
    # Each pet's name.
    pets: dict[str, str]
    asked: str


class Recall(Environment[Task]):
    config: RecallConfig
    has_asked = False

    @classmethod
    def generate_tasks(cls, config: RecallConfig, split: str) -> Iterator[dict[str, object]]:
        households = list(product(combinations(PETS, 2), permutations(NAMES, 2)))
        chance = random.Random(config.seed)
        chance.shuffle(households)
        for pets, names in households[:_HELD_OUT] if split == "validation" else households[_HELD_OUT:]:
            facts = chance.sample(list(zip(pets, names, strict=True)), 2)
            yield {"responses_create_params": {"input": _PROMPT}, "pets": dict(facts), "asked": chance.choice(pets)}

    async def opening_turn(self) -> str:
        return " ".join(f"My {pet} is {name}." for pet, name in self.task.pets.items())

    async def user_turn(self, response: Response) -> str | None:
        if self.has_asked:
            return None
        self.has_asked = True
        return f"Who is my {self.task.asked}?"

    async def verify(self, response: Response) -> float:
        # Only the first name counts, or giving both would win.
        names = _ANY_NAME.findall(response.final_text)
        replies = sum(item.role == "assistant" for item in response.output)
        return float(replies == 2 and names[:1] == [self.task.pets[self.task.asked]])
