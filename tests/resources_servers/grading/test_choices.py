import pytest

from resources_servers.grading.choices import chosen_letter

MODES = ("strict_single_letter_boxed", "lenient_boxed", "lenient_answer_colon")
OPTIONS = {"A": "York", "B": "New York", "C": "-1", "D": "1"}


@pytest.mark.parametrize(
    ("reply", "by_mode"),
    [
        (r"So \boxed{B}.", "BB-"),
        (r"$\boxed{\text{(B)}}$", "BB-"),
        (r"\boxed{b}", "-B-"),
        (r"\boxed{A}, no, \boxed{B}", "BB-"),
        (r"\boxed{new  york}", "-B-"),
        (r"\boxed{B) New York}", "-B-"),
        (r"\boxed{-1}", "-C-"),
        ("Answer: A\n**Final answer:** (b).\nDone", "--B"),
        ("Answer:\nNew York", "--B"),
        (r"Answer: \boxed{B}", "BBB"),
        (r"\boxed{A) New York}", "---"),
        (r"\boxed{not York}", "---"),
        (r"\boxed{A, B}", "---"),
        ("Answer: A or B", "---"),
        (r"\boxed{E}", "---"),
        (r"\boxed{}", "---"),
        (r"\boxed{B", "---"),
        (r"<think>Answer: \boxed{B}</think>Unsure.", "---"),
        ("B", "---"),
    ],
)
def test_what_each_mode_reads(reply, by_mode):
    assert "".join(chosen_letter(reply, OPTIONS, mode) or "-" for mode in MODES) == by_mode


def test_letters_need_no_texts():
    assert [chosen_letter(rf"\boxed{{{said}}}", "ABCD", "lenient_boxed") for said in ("C", "", "AB")] == [
        "C",
        None,
        None,
    ]


@pytest.mark.parametrize("piece", ["\\boxed{", "{", "answer ", "answer:", " ", "<think>"])
@pytest.mark.timeout(60)
def test_a_huge_reply_does_not_hang_the_reader(piece):
    assert {chosen_letter("Answer: \\boxed{" + piece * 200_000, OPTIONS, mode) for mode in MODES} == {None}
