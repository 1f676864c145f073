"""Takes the answer from a reply, and removes the formatting that models put around it."""

import re

from ng_core.protocol.responses import last_tagged_answer
from resources_servers.grading.answers import ends_inside_answer, last_box, without_thinking

_WRAPPERS = [
    re.compile(pattern, re.DOTALL)
    for pattern in (
        r"```(?:[a-z]*\n)?(.*)```",
        r"`(.*)`",
        r"\*\*(.*)\*\*",
        r"\$(.*)\$",
        r"\\\((.*)\\\)",
        r"\\\[(.*)\\\]",
        r"\\(?:boxed|text)\{(.*)\}",
        r'"([^"]*)"',
        r"'([^']*)'",
        r"“([^“”]*)”",
        r"(.*[^.])\.",
    )
]
_MAX_WRAPPERS = 6
_FRACTION = re.compile(r"\\d?frac\{(\d+)\}\{(\d+)\}")
_WHOLE_NUMBER = re.compile(r"(-?(?:\d+|[1-9]\d{0,2}(?:,\d{3})+))(?:\.0+)?")


def final_answer(reply: str, *, is_cut: bool = False) -> str | None:
    """Return what the last `<answer>` tags outside the reasoning hold, or else the last box."""
    text = without_thinking(reply)
    if is_cut and ends_inside_answer(text):
        return None
    tagged = last_tagged_answer(text)
    return last_box(text) if tagged is None else tagged


def spellings(answer: str) -> list[str]:
    """Return the answer as it was written, and then with less and less formatting. All say the same."""
    found = [answer]
    for _ in range(_MAX_WRAPPERS):
        wrapped = next(filter(None, (wrapper.fullmatch(found[-1]) for wrapper in _WRAPPERS)), None)
        if wrapped is None or not wrapped[1].strip():
            break
        found.append(wrapped[1].strip())
    bare = "\n".join(line.strip() for line in found[-1].replace("−", "-").splitlines())
    found.append(bare)
    if bare.lower() in ("true", "false", "yes", "no"):
        found.append(bare.capitalize())
    if fraction := _FRACTION.fullmatch(bare):
        found.append(f"{fraction[1]}/{fraction[2]}")
    if "\\times" in bare:
        found.append(bare.replace("\\times", "×"))
    if number := _WHOLE_NUMBER.fullmatch(bare):
        found.append(number[1].replace(",", ""))
    return list(dict.fromkeys(found))
