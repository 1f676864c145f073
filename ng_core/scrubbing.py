"""Make text safe to show: no secrets, no terminal escapes."""

import json
import re
from collections.abc import Iterable, Iterator

from ng_core.secret_names import is_secret_parameter

MASK = "***"
# Starts each key that a server makes for itself, so that a launcher masks it without knowing it.
OWN_KEY_PREFIX = "rollmesh-key-"
_OWN_KEY = re.compile(OWN_KEY_PREFIX + "[0-9a-f]+")
_URL_PASSWORD = re.compile(r"(://[^/\s:@]{0,256}:)([^/\s@]{1,1024})(?=@)")
# A name is a token if it is long, or stands alone in a web address. `ssh://git@host` has none.
_URL_TOKEN = re.compile(
    r"(://(?=[\w-]{20,4096}(?::[^/\s@]{0,1024})?@)|(?i:https?)://(?=[^/\s:@\"',]{1,4096}:?@))([^:@]+)"
)
_URL_PARAMETER = re.compile(r"[?&;#]([\w.-]{1,64})=")
# A colon before a space ends the URL, as in `URL: what went wrong`.
_URL_VALUE = re.compile(r"""(?:[^&\s:"']|:(?=\S)){1,4096}""")
_SIGNATURE = re.compile(r"(/rollouts/[\w.-]{1,128}(?:~|%7[Ee]))[0-9a-f]{32}")
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


class Scrubber:
    """Replaces known secrets, and passwords, keys and signatures in URLs, with `***`."""

    def __init__(self, secrets: Iterable[str] = ()) -> None:
        self.secrets = {secret for secret in secrets if secret}
        forms = {form for secret in self.secrets for form in (secret, json.dumps(secret)[1:-1], *secret.splitlines())}
        # Placeholders such as `test` or `EMPTY` are common keys, so a short secret matches only as a whole word,
        # and one of under four characters would match ordinary numbers and words.
        patterns = [
            re.escape(form) if len(form) >= 8 else rf"(?<!\w){re.escape(form)}(?!\w)"
            for form in sorted(forms, key=len, reverse=True)
            if len(form) >= 4
        ]
        self._pattern = re.compile("|".join(patterns)) if patterns else None

    def __call__(self, text: str) -> str:
        if self._pattern:
            text = self._pattern.sub(MASK, text)
        text = _SIGNATURE.sub(rf"\1{MASK}", text)
        text = _OWN_KEY.sub(MASK, text)
        parts = []
        shown_from = 0
        for start, end in sorted(_secret_spans(text)):
            if start >= shown_from:
                parts += [text[shown_from:start], MASK]
            shown_from = max(shown_from, end)
        return "".join(parts) + text[shown_from:]


def secrets_in_urls(text: str) -> list[str]:
    return [text[start:end] for start, end in _secret_spans(text)]


def _secret_spans(text: str) -> Iterator[tuple[int, int]]:
    """Where the URLs in a text have passwords and keys. An access log has a URL without its start."""
    if "://" in text or "?" in text:
        yield from (match.span(2) for match in _URL_PASSWORD.finditer(text))
        yield from (match.span(2) for match in _URL_TOKEN.finditer(text))
        for name in _URL_PARAMETER.finditer(text):
            if is_secret_parameter(name[1]) and (value := _URL_VALUE.match(text, name.end())):
                yield value.span()


def printable(text: str) -> str:
    """Spell out control characters, so that a model's or a user's text can't drive the terminal."""
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)
