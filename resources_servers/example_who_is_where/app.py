"""Reading practice that a very small model learns in minutes: three people, three cities, and who is in one."""

import re

from pydantic import BaseModel

from ng_core import Environment, Response

NAMES = "Ann Ben Bob Dan Eva Ian Jim Kim Leo Max Mia Ned Pam Sam Tom Zoe"
_ANY_NAME = re.compile(rf"\b({NAMES.replace(' ', '|')})\b")


class Task(BaseModel):
    expected_answer: str


def first_name_is(expected: str, reply: str) -> bool:
    """Only the first name counts, or listing all three would win."""
    return _ANY_NAME.findall(reply)[:1] == [expected]


class WhoIsWhere(Environment[Task]):
    stateless = True

    async def verify(self, response: Response) -> float:
        return float(first_name_is(self.task.expected_answer, response.final_text))
