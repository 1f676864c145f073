"""Reading sampled text piece by piece. No I/O."""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from ng_core.jsontext import MAX_NESTING, loads_within

_SPACE = re.compile(r"\s*")
_DECODER = json.JSONDecoder()


@dataclass
class Cursor:
    """A place in a text. A method that does not find what it reads raises ValueError."""

    text: str
    position: int = 0

    def accept(self, pattern: str) -> re.Match[str] | None:
        """Move past white space and a match of the regular expression, if one is next."""
        match = re.compile(pattern, re.DOTALL).match(self.text, self._after_space())
        if match:
            self.position = match.end()
        return match

    def expect(self, pattern: str) -> re.Match[str]:
        if match := self.accept(pattern):
            return match
        raise ValueError(f"expected {pattern}")

    def until(self, pattern: str) -> str:
        """Return the text before the next match, with its white space, and move past the match."""
        match = re.compile(pattern).search(self.text, self.position)
        if not match:
            raise ValueError(f"expected {pattern}")
        passed = self.text[self.position : match.start()]
        self.position = match.end()
        return passed

    def json(self) -> Any:
        """Read one JSON value. Its strings may hold any marker."""
        start = self._after_space()
        _, self.position = _DECODER.raw_decode(self.text, start)
        return json_value(self.text[start : self.position])

    def _after_space(self) -> int:
        space = _SPACE.match(self.text, self.position)
        return space.end() if space else self.position


def json_value(text: str) -> Any:
    """Raise ValueError unless it is JSON that the rest of the mesh can carry."""
    return loads_within(text.encode(errors="surrogatepass"), MAX_NESTING)


def without_partial(text: str, markers: Iterable[str]) -> str:
    """Leave off an ending that may turn out to be the start of a marker."""
    lengths = (n for marker in markers for n in range(1, len(marker)) if text.endswith(marker[:n]))
    return text[: len(text) - max(lengths, default=0)]
