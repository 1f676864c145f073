"""Which Tinker service is meant, and which key may go there. No I/O."""

import os
from typing import Annotated
from urllib.parse import urlsplit

from pydantic import AfterValidator

from ng_core.jsontext import Json
from ng_core.scrubbing import MASK

PUBLIC_URL = "https://tinker.thinkingmachines.dev/services/tinker-prod"
_PUBLIC = "public"


def _service_url(url: str) -> str:
    """The SDK takes an empty URL for the public service, so that one must be asked for by name."""
    parts = urlsplit(_spelt_out(url))
    if parts.scheme not in ("http", "https") or not parts.hostname:
        raise ValueError(f"must be `{_PUBLIC}`, for Thinking Machines' service, or start with http:// or https://")
    # It is written into checkpoints.
    if "@" in parts.netloc or parts.query or parts.fragment:
        raise ValueError("can't hold a password or parameters; the key goes into api_key")
    return _spelt_out(url)


ServiceUrl = Annotated[str, AfterValidator(_service_url)]


def access_fallbacks(fields: Json) -> Json:
    """The `base_url` and `api_key` that a block leaves out, from the SDK's variables.

    The key goes only to the service that it was set with.
    """
    environment_url = os.environ.get("TINKER_BASE_URL")
    url = fields.get("base_url", environment_url)
    is_meant = is_same_service(url, _PUBLIC if environment_url is None else environment_url)
    found = {"base_url": environment_url, "api_key": (is_meant and os.environ.get("TINKER_API_KEY")) or None}
    return {name: value for name, value in found.items() if value is not None and name not in fields}


def access_in(block: Json) -> Json:
    """The `base_url` and `api_key` that a block names. A dump's masked key is none."""
    return {name: block[name] for name in ("base_url", "api_key") if block.get(name, MASK) != MASK}


def is_same_service(url: object, other: object) -> bool:
    return isinstance(url, str) and isinstance(other, str) and _spelt_out(url) == _spelt_out(other)


def _spelt_out(url: str) -> str:
    return PUBLIC_URL if url == _PUBLIC else url.rstrip("/")
