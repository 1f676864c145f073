"""A reward that differs between any two long replies, so that no group is skipped."""

from ng_core import Environment, Response


def share_of_e(text: str) -> float:
    return text.count("e") / max(1, len(text))


class LetterShare(Environment):
    async def verify(self, response: Response) -> float:
        return share_of_e(response.final_text)
