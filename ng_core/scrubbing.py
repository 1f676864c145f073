"""Make text safe to show: no secrets, no terminal escapes."""

import json
import re
from collections.abc import Iterable

MASK = "***"
_URL_PASSWORD = re.compile(r"(://[^/\s:@]{0,256}:)[^/\s@]{1,1024}(?=@)")
_URL_KEY = re.compile(r"([?&](?:api[_-]?key|key|token|access_token|sig)=)[^&\s:]+", re.IGNORECASE)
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
        return _URL_KEY.sub(rf"\1{MASK}", _URL_PASSWORD.sub(rf"\1{MASK}", text)) if "://" in text else text


def printable(text: str) -> str:
    """Spell out control characters, so that a model's or a user's text can't drive the terminal."""
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)
