"""Scores a multiple-choice answer 1 if it is the expected letter, else 0."""

from typing import Annotated, Literal

from pydantic import BaseModel, BeforeValidator

from ng_core import Environment, Response, Verdict
from resources_servers.grading.answers import from_json_text, unreadable_gold
from resources_servers.grading.choices import chosen_letter


class Task(BaseModel):
    # Parquet gives each option every letter, with null for all but its own.
    options: Annotated[list[dict[str, str | int | float | None]], BeforeValidator(from_json_text)]
    expected_answer: str
    grading_mode: Literal["strict_single_letter_boxed", "lenient_boxed", "lenient_answer_colon", "", None] = None


class Mcqa(Environment[Task]):
    stateless = True

    async def verify(self, response: Response) -> Verdict:
        task = self.task
        options = {key.upper(): str(text) for entry in task.options for key, text in entry.items() if text is not None}
        gold = task.expected_answer.strip().upper()
        if gold not in options or not (len(gold) == 1 and "A" <= gold <= "Z"):
            raise unreadable_gold(task.expected_answer, f"is not the letter of an option ({', '.join(options)})")
        mode = task.grading_mode or "strict_single_letter_boxed"
        letter = chosen_letter(response.final_text, options, mode, is_cut=response.is_cut)
        return Verdict(reward=float(letter == gold), extracted_answer=letter)
