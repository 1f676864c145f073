"""Scorers that stand in for those of reasoning-gym that run the answer as code, or that misjudge it.

Each takes the library's dataset, an answer and the entry. It may raise an error on an answer that it can't read.
"""

import ast
import cmath
import json
import math
import re
from collections.abc import Callable
from fractions import Fraction
from typing import Any

import sympy

from ng_core.jsontext import Json
from resources_servers.reasoning_gym.formulas import read_arithmetic, read_formula

Scorer = Callable[[Any, str, Json], float]
# reasoning-gym's own score for a right word with more letters after it.
_NEARLY = 0.8


def _unmended(dataset: Any, answer: str, entry: Json) -> float:
    return float(dataset.score_answer(answer, entry))


def _reaches(answer: str, numbers: list[int], target: int) -> bool:
    expression, equals, result = answer.partition("=")
    value, used = read_arithmetic(expression)
    return value == target and sorted(used) == sorted(numbers) and (not equals or result.strip() == str(target))


def _countdown(dataset: Any, answer: str, entry: Json) -> float:
    return 1.0 if _reaches(answer, entry["metadata"]["numbers"], entry["metadata"]["target"]) else 0.05


def _puzzle24(dataset: Any, answer: str, entry: Json) -> float:
    return 1.0 if _reaches(answer, entry["metadata"]["numbers"], 24) else 0.01


def _integral(dataset: Any, answer: str, entry: Json) -> float:
    derivative = sympy.diff(read_formula(answer), sympy.Symbol(entry["metadata"]["variable"]))
    return float(sympy.simplify(derivative - read_formula(entry["metadata"]["integrand"])) == 0)


def _polynomial(dataset: Any, answer: str, entry: Json) -> float:
    return float(read_formula(answer) == read_formula(entry["answer"]))


def _grid_text(rows: Any) -> str:
    return "\n".join(" ".join(map(str, row)) for row in rows)


# These four give the library's partial credit to the right answer in the form of a Python list.
def _binary_matrix(dataset: Any, answer: str, entry: Json) -> float:
    return 0.1 if answer.startswith("[") and _grid_text(ast.literal_eval(answer)) == entry["answer"] else 0.0


def _spiral_matrix(dataset: Any, answer: str, entry: Json) -> float:
    return 0.1 if "," in answer and _grid_text([ast.literal_eval(answer)]) == entry["answer"].strip() else 0.0


def _string_insertion(dataset: Any, answer: str, entry: Json) -> float:
    return 0.1 if answer.startswith("[") and "".join(ast.literal_eval(answer)) == entry["answer"] else 0.0


def _n_queens(dataset: Any, answer: str, entry: Json) -> float:
    boards = entry["metadata"]["valid_answers"]
    if answer in boards:
        return 1.0
    return 0.5 if answer.startswith("[") and _grid_text(ast.literal_eval(answer)) in boards else 0.0


def _same_text(dataset: Any, answer: str, entry: Json) -> float:
    return float(answer == entry["answer"])


def _same_numbers(dataset: Any, answer: str, entry: Json) -> float:
    given = ast.literal_eval(answer)
    expected = ast.literal_eval(entry["answer"])
    return float(isinstance(given, list) and list(map(float, given)) == list(map(float, expected)))


def _complex_number(dataset: Any, answer: str, entry: Json) -> float:
    number = dataset.parse_string_to_complex(answer)
    return _unmended(dataset, answer, entry) if number is not None and cmath.isfinite(number) else 0.0


def _probability(dataset: Any, answer: str, entry: Json) -> float:
    given = float(Fraction(answer))
    expected = float(Fraction(entry["answer"]))
    # The library's tolerance alone would accept 0 for a small probability.
    return float(abs(given - expected) <= min(1e-4, 0.05 * expected))


def _one_fraction(dataset: Any, answer: str, entry: Json) -> float:
    is_alone = re.fullmatch(r"\\d?frac\s*\{[^{}]*\}\s*\{[^{}]*\}|[^\\]*", answer.strip("$ "))
    return _unmended(dataset, answer, entry) if is_alone else 0.05


def _amount(dataset: Any, answer: str, entry: Json) -> float:
    numbers = re.findall(r"-?\d*\.?\d+", re.sub(r"\$|(?<=\d),(?=\d{3})", "", answer))
    if len(numbers) != 1:
        return 0.0
    return 1.0 if math.isclose(float(numbers[0]), float(entry["answer"])) else 0.01


def _chosen_number(dataset: Any, answer: str, entry: Json) -> float:
    given = float(answer.replace(",", ""))
    nearest = min(entry["metadata"]["candidates"], key=lambda candidate: abs(candidate - given))
    return _unmended(dataset, answer, entry) if nearest == entry["metadata"]["solution"] else 0.0


def _buttons(dataset: Any, answer: str, entry: Json) -> float:
    return 0.0 if re.search(r"[D-Z]", answer.replace("\\rightarrow", "").upper()) else _unmended(dataset, answer, entry)


def _full_only_if_same(read: Callable[[str], Any]) -> Scorer:
    """Mend a scorer that overlooks whatever follows the right answer."""

    def score(dataset: Any, answer: str, entry: Json) -> float:
        if read(answer) == read(entry["answer"]):
            return 1.0
        partial = _unmended(dataset, answer, entry)
        return _NEARLY if math.isclose(partial, 1) else partial

    return score


_RUN_THE_ANSWER: dict[str, Scorer] = {
    "binary_matrix": _binary_matrix,
    "countdown": _countdown,
    "intermediate_integration": _integral,
    "n_queens": _n_queens,
    "polynomial_multiplication": _polynomial,
    "puzzle24": _puzzle24,
    "simple_integration": _integral,
    "spiral_matrix": _spiral_matrix,
    "string_insertion": _string_insertion,
}
_MISJUDGE: dict[str, Scorer] = {
    "coin_flip": _probability,
    "complex_arithmetic": _complex_number,
    "figlet_font": _full_only_if_same(lambda text: text.lower().replace(" ", "")),
    "fraction_simplification": _one_fraction,
    "game_of_life": _full_only_if_same(json.loads),
    "game_of_life_halting": _same_text,
    "gsm_symbolic": _amount,
    "letter_jumble": _full_only_if_same(lambda text: text.lower().split()),
    "list_functions": _same_numbers,
    "number_filtering": _same_numbers,
    "number_format": _chosen_number,
    "number_sorting": _same_numbers,
    "quantum_lock": _buttons,
    "spell_backward": _full_only_if_same(str.lower),
    "word_sorting": _full_only_if_same(lambda text: [word.strip() for word in text.split(",")]),
}
MENDED = _RUN_THE_ANSWER | _MISJUDGE


def score_answer(task: str, dataset: Any, answer: str, entry: Json) -> float:
    """Score one spelling of an answer."""
    # The library's common scorer would give 0 to a reference answer that is empty.
    if entry["answer"] is not None and answer == entry["answer"].strip():
        return 1.0
    return MENDED.get(task, _unmended)(dataset, answer, entry)
