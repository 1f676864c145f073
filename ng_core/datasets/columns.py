"""Finds a row's columns by name, and fills a prompt template with them."""

import re
from collections.abc import Iterable
from typing import Any

from ng_core.jsontext import Json, as_text
from ng_core.protocol.errors import did_you_mean

_BRACES = re.compile(
    # A LaTeX command's arguments are never filled in, or \boxed{answer} would give the answer away.
    r"\\[A-Za-z]{2,}(?:\{[^{}]*\})+|\{(?P<doubled>\{[^{}]*\})\}|(?P<script>[\^_]?)\{(?P<name>[^{}]+)\}"
)
_NAME = re.compile(r"[^\W\d][\w .-]*")


class MissingColumn(ValueError):
    """One row's problem, unless every row has it."""


def fold(name: str) -> str:
    return name.strip().lower().replace(" ", "_")


class Columns:
    """A row, looked up by exact name, then whatever the case and padding, then by dotted path."""

    def __init__(self, row: Json) -> None:
        self._row = row
        self._spelling = {fold(name): name for name in row}

    def present(self, names: Iterable[str]) -> Iterable[tuple[str, Any]]:
        """The name, as the row spells it, and the value of each one that the row has."""
        for name in names:
            if (spelt := name if name in self._row else self._spelling.get(fold(name))) is not None:
                yield spelt, self._row[spelt]
            elif "." in name:
                outer, _, inner = name.partition(".")
                if isinstance(nested := self._row.get(outer), dict):
                    yield from ((name, value) for _, value in Columns(nested).present([inner]))

    def require(self, name: str, setting: str) -> tuple[str, Any]:
        for column in self.present([name]):
            return column
        raise MissingColumn(f"{setting} names '{name}', which is not a column{did_you_mean(name, self._row)}")

    def fill(self, template: str, prompt_column: str | None) -> str:
        """The template with each `{column}` replaced, in one pass so that row text is never expanded."""
        filled: list[str] = []

        def replace(match: re.Match[str]) -> str:
            name = prompt_column if match["name"] == "prompt" and prompt_column else match["name"]
            if name is None:
                return match["doubled"] or match[0]
            if (match["script"] or not _NAME.fullmatch(name)) and not any(self.present([name])):
                return match[0]
            _, value = self.require(name, "prompt_template")
            if value is None:
                raise ValueError(f"prompt_template needs '{name}', which is null")
            if isinstance(value, list) and any(isinstance(item, dict) and "role" in item for item in value):
                raise ValueError(f"prompt_template needs text, but '{name}' is a list of messages")
            filled.append(as_text(value))
            return match["script"] + filled[-1]

        prompt = _BRACES.sub(replace, template)
        if not filled:
            raise MissingColumn("prompt_template names no column; write one in single braces, such as {question}")
        if not any(text.strip() for text in filled):
            raise ValueError("no prompt: every column that prompt_template names is empty")
        return prompt
