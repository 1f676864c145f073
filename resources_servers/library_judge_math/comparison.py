"""Decides whether an answer equals the gold one: here if both are simple, else in a worker."""

import re
from fractions import Fraction

from resources_servers.grading.answers import unreadable_gold
from resources_servers.library_judge_math.notation import plain_number, read
from resources_servers.library_judge_math.pool import WorkerPool

# Two letters are a product, unless one is o, which nobody uses as a variable.
_WORDS = re.compile(r"(?i)(?!infinity|[a-dx-z]{3}$)[a-z]{3,}|[a-z]o|o[a-z]|[a-z]{2,}(?: [a-z]{2,}){1,4}")
# As maths, 4:30 would equal 2:15, and 101_2 would equal 101_3.
_TIME_OR_BASE = re.compile(r"\d{1,2}:[0-5]\d|\d+_\{?\d+\}?")
_BASE = re.compile(r"\d_\{?(?!10\b)\d")
# Not "none" or "unknown", which can be real answers.
_PLACEHOLDERS = {"", "n/a", "nan", "null", "todo", "tbd", "tba", "fixme", "placeholder"}


async def is_correct(gold: str, answer: str | None, pool: WorkerPool) -> bool:
    """Raises MeshError if the gold answer is unreadable, whatever the model wrote."""
    expected, given = read(gold), read(answer or "")
    if expected.value.lower() in _PLACEHOLDERS:
        raise unreadable_gold(gold, "is empty or a placeholder")
    value = "" if expected.units and given.units and expected.units != given.units else given.value
    if _BASE.search(value) and not _BASE.search(expected.value):  # math-verify drops the base
        value = ""

    if _WORDS.fullmatch(expected.value) or all(map(_TIME_OR_BASE.fullmatch, (expected.value, value))):
        return re.sub(r"[{}]", "", expected.value).lower() == re.sub(r"[{}]", "", value).lower()

    # Datasets store 50% as 50 or as 0.5, so a percentage on one side only has two readings.
    factors = {Fraction(1), Fraction(100) ** (expected.percent - given.percent)}
    gold_number, number = plain_number(expected.value), plain_number(value)
    if gold_number is not None and (number is not None or not value):
        return number is not None and any(number * factor == gold_number for factor in factors)

    gold_latex = expected.value if gold_number is None else str(gold_number)
    latex = value if number is None else str(number)
    readings = [latex if factor == 1 else rf"{factor}\cdot({latex})" for factor in sorted(factors)] if value else []
    return await pool.any_equal(gold_latex, readings)
