import ast
import re

import pytest

pytestmark = pytest.mark.catalogues


def near_sorted(entry):
    return str([str(float(number) + 0.5) for number in ast.literal_eval(entry.reference)])


def integrand(entry):
    return re.search(r"∫ (.*) d(\w)", entry.question).groups()


@pytest.mark.parametrize(
    ("task", "wrong"),
    [
        ("coin_flip", lambda entry: "0"),
        (
            "fraction_simplification",
            lambda entry: r"\frac{{{}}}{{{}}} + 7".format(*re.findall(r"\d+", entry.reference)),
        ),
        ("complex_arithmetic", lambda entry: "nan"),
        ("countdown", lambda entry: f"floor({entry.reference})"),
        ("countdown", lambda entry: f"{entry.reference} = -1"),
        ("game_of_life", lambda entry: entry.reference[:-1] + ",[1]]"),
        ("game_of_life_halting", lambda entry: str(entry.reference != "True")),
        ("gsm_symbolic", lambda entry: f"-{entry.reference}"),
        ("gsm_symbolic", lambda entry: f"{entry.reference} or 7"),
        ("letter_jumble", lambda entry: f"{entry.reference} banana"),
        ("number_sorting", near_sorted),
        ("polynomial_multiplication", lambda entry: f"expand({entry.reference})"),
        ("puzzle24", lambda entry: "1 * 2 * 3 * 4"),
        ("quantum_lock", lambda entry: f"{entry.reference} or not"),
        ("simple_integration", lambda entry: "integrate({}, {})".format(*integrand(entry))),
        ("spell_backward", lambda entry: f"{entry.reference}s"),
        ("word_sorting", lambda entry: f"{entry.reference}, banana"),
    ],
)
def test_wrong_answers_that_the_library_accepts_get_less(pool, task, wrong):
    for index in range(3):
        entry = pool.score(task, {}, 1, index)
        assert pool.score(task, {}, 1, index, wrong(entry)).score <= 0.8


@pytest.mark.parametrize(
    ("task", "answer", "score"),
    [
        ("coin_flip", "5/16", 1),
        ("complex_arithmetic", "-15 + 3i", 1),
        ("countdown", "-6 + 4 × 94 − 61 = 309", 1),
        ("countdown", "94 * 4 + 61 - 6", 0.05),
        ("game_of_life_halting", "false", 1),
        ("gsm_symbolic", "$288.00", 1),
        ("intermediate_integration", "-(4/3)*sqrt(-2*x - 8)^3", 1),
        ("number_filtering", '["14", "-48.986", "30.3", "-81"]', 1),
        ("number_format", "569,204,296.88", 1),
        ("number_sorting", "[52.2, 30, 14, -49, -81]", 1),
        ("polynomial_multiplication", "-896*x + 3584*x^2 + 2240*x^3", 1),
        ("puzzle24", "(8 - 5) * 10 - 6", 1),
        ("quantum_lock", "B -> B -> B -> B", 1),
        ("simple_integration", "-1.25*x - 34/15*x**8 + c", 1),
        ("spell_backward", "AINOMMA", 1),
        ("spiral_matrix", "[4, 6, 7, 3, 9, 1, 9, 7, 0, 6, 7, 0, 7, 6, 1, 1]", 0.1),
        ("string_insertion", str(list("EACADDDDB")), 0.1),
    ],
)
def test_answers_in_other_words(pool, task, answer, score):
    assert pool.score(task, {}, 1, 0, answer).score == score


def test_an_answer_that_takes_for_ever_scores_nothing(pool):
    scored = pool.score("simple_integration", {}, 1, 0, "9**9**9**9")
    assert (scored.score, scored.mistake) == (0, "scoring it takes too much time or memory")
    assert pool.score("simple_integration", {}, 1, 0, scored.reference).score == 1


def test_an_answer_that_makes_the_scorer_raise_scores_nothing(pool):
    scored = pool.score("prime_factorization", {}, 1, 0, "banana")
    assert scored.score == 0
    assert "ValueError" in scored.mistake
