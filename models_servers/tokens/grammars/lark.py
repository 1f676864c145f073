"""Writing a grammar in llguidance's dialect of Lark. Each method returns an expression. No I/O."""

import json
import re
from collections.abc import Iterable, Mapping

from ng_core.jsontext import Json

# In a pattern: a place where a little white space may stand, and a place for an expression.
_PLACES = re.compile(r"(~|\b(?:NAME|ARGUMENTS|NUMBER|LABEL|KEY)\b)")
_GAP = r"/[ \n]{1,2}/?"
_ANY_TEXT = "/(?s:.*)/"
# On one line, or a model could write white space until it is cut. Releases of llguidance differ on a bounded pattern.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}


class Lark:
    def __init__(self, control_tokens: Mapping[str, int]) -> None:
        self._control_tokens = control_tokens
        self._rules: dict[tuple[str, str], str] = {}

    def grammar(self, start: str) -> str:
        rules = (f"{name}{options}: {body}" for (options, body), name in self._rules.items())
        return "\n".join([f"start: {start}", *rules])

    def text(self, text: str) -> str:
        """Where it holds a control token, that token and not its letters."""
        return " ".join(self.token(part) if isinstance(part, int) else json.dumps(part) for part in self._parts(text))

    def pattern(self, pattern: str, **expressions: str) -> str:
        """Text with `~` for optional white space, and with words such as NAME, which `expressions` replace."""
        places = expressions | {"~": _GAP}
        return " ".join(places[part] if part in places else self.text(part) for part in _PLACES.split(pattern) if part)

    def until(self, closer: str) -> str:
        """Any text, and then the closer."""
        first, *rest = self._parts(closer)
        if isinstance(first, int):
            return f"{_ANY_TEXT} {self.text(closer)}"
        # Text ends where a control token comes. Without one, it must be told to end at the closer's first match.
        terminal = self._rule(f"{_ANY_TEXT} {json.dumps(first)}", is_terminal=True)
        return f"{terminal} {self.text(closer.removeprefix(first))}" if rest else self._rule(terminal, "[lazy]")

    def json(self, schema: Json, *, lenient: bool = False) -> str:
        """With `lenient`, keywords that can't be enforced are passed over."""
        options = _JSON_STYLE | {"lenient": lenient, "coerce_one_of": lenient}
        return self._rule(f"%json {json.dumps(schema | {'x-guidance': options})}")

    def one_of(self, options: Iterable[str]) -> str:
        return self._rule(" | ".join(options))

    def token(self, token_id: int) -> str:
        return f"<[{token_id}]>"

    def _rule(self, body: str, options: str = "", *, is_terminal: bool = False) -> str:
        name = f"{'TEXT' if is_terminal else 'rule'}_{len(self._rules)}"
        return self._rules.setdefault((options, body), name)

    def _parts(self, text: str) -> list[str | int]:
        present = sorted((token for token in self._control_tokens if token in text), key=len, reverse=True)
        parts = re.split(f"({'|'.join(map(re.escape, present))})", text) if present else [text]
        return [self._control_tokens.get(part, part) for part in parts if part]
