import pytest

from resources_servers.reasoning_gym.answers import final_answer, spellings


@pytest.mark.parametrize(
    ("reply", "answer"),
    [
        ("<answer>1</answer> No, <answer>\n2\n</answer> it is.", "2"),
        ("<think><answer>1</answer></think>I give up.", None),
        ("<think><answer>1</answer>", None),
        (r"So \boxed{7}.", "7"),
        ("<answer></answer>", ""),
        ("7", None),
    ],
)
def test_the_last_answer_outside_the_reasoning_counts(reply, answer):
    assert final_answer(reply) == answer


def test_an_answer_that_is_cut_cancels_the_one_before():
    assert final_answer("<answer>1</answer> No, <answer>2", is_cut=True) is None


@pytest.mark.parametrize(
    ("written", "bare"),
    [
        (r"$\boxed{\text{yes}}$.", "Yes"),
        ("**−1,234.0**", "-1234"),
        ("```text\n 1 2 \r\n 3 4\n```", "1 2\n3 4"),
        ("1,23", "1,23"),
        ("1.5", "1.5"),
        ("...", "..."),
        ("****", "****"),
    ],
)
def test_formatting_is_removed(written, bare):
    assert (spellings(written)[0], spellings(written)[-1]) == (written, bare)
