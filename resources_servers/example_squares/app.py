"""A question that can't be answered without looking: four coloured squares, and the colour of one of them."""

import random
import re
from collections.abc import Iterator
from itertools import permutations
from typing import TYPE_CHECKING

from pydantic import BaseModel, Field

from ng_core import Environment, EnvironmentConfig, Response

if TYPE_CHECKING:
    from PIL.Image import Image

COLOURS = ("red", "green", "blue", "yellow", "purple", "orange")
PLACES = ("top-left", "top-right", "bottom-left", "bottom-right")
SIDE = 32
_ANY_COLOUR = re.compile(rf"\b({'|'.join(COLOURS)})\b")
# Of the 360 ways to colour the squares.
_HELD_OUT = 64


class SquaresConfig(EnvironmentConfig):
    seed: int = Field(default=0, description="Draws the pictures, and chooses the order of the tasks.")


class Task(BaseModel):
    expected_answer: str


def colourings(split: str) -> list[tuple[str, ...]]:
    """Each has the squares' colours, in the order of `PLACES`. The splits share none."""
    every = list(permutations(COLOURS, len(PLACES)))
    random.Random(0).shuffle(every)
    return every[:_HELD_OUT] if split == "validation" else every[_HELD_OUT:]


def draw(colours: tuple[str, ...], chance: random.Random) -> "Image":
    """Each square has a random size and place within its quarter."""
    from PIL import Image, ImageDraw

    image = Image.new("RGB", (SIDE, SIDE), "white")
    quarter = SIDE // 2
    for index, colour in enumerate(colours):
        size = chance.randint(10, 14)
        left = index % 2 * quarter + chance.randint(0, quarter - size)
        top = index // 2 * quarter + chance.randint(0, quarter - size)
        ImageDraw.Draw(image).rectangle((left, top, left + size - 1, top + size - 1), colour)
    return image


def question_about(place: str) -> str:
    return f"What colour is the {place} square?"


class Squares(Environment[Task]):
    config: SquaresConfig
    stateless = True

    @classmethod
    def generate_tasks(cls, config: SquaresConfig, split: str) -> Iterator[dict[str, object]]:
        chance = random.Random(f"{config.seed} {split}")
        tasks = [(colours, index) for colours in colourings(split) for index in range(len(PLACES))]
        chance.shuffle(tasks)
        for colours, index in tasks:
            yield {"prompt": question_about(PLACES[index]), "image": draw(colours, chance), "answer": colours[index]}

    async def verify(self, response: Response) -> float:
        # Only the first colour counts, or listing them all would win.
        return float(_ANY_COLOUR.findall(response.final_text.lower())[:1] == [self.task.expected_answer])
