"""Pictures among the parts of messages and tool results. No I/O."""

from collections.abc import Iterator
from typing import Any

from ng_core.jsontext import Json

# Text, or parts of the types input_text and input_image.
ToolOutput = str | list[Json]
_ADDRESS_FIELDS = ("image_url", "video_url", "audio_url", "file_url")
_MOVED = "[The picture follows in the next message.]"


def has_pictures(content: Any) -> bool:
    """Tell whether a chat message's content has any."""
    return isinstance(content, list) and any(_is_picture(part) for part in content)


def with_pictures_after_results(messages: list[Json]) -> list[Json]:
    """Chat Completions takes only text from a tool, so its pictures follow in a user's message."""
    moved: list[Json] = []
    waiting: list[Json] = []
    for message in messages:
        if waiting and message.get("role") != "tool":
            moved.append({"role": "user", "content": waiting})
            waiting = []
        if message.get("role") == "tool" and has_pictures(content := message.get("content", [])):
            waiting += filter(_is_picture, content)
            texts = [{"type": "text", "text": _MOVED} if _is_picture(part) else part for part in content]
            message = message | {"content": texts}
        moved.append(message)
    return [*moved, {"role": "user", "content": waiting}] if waiting else moved


def addresses_in(request: Any) -> Iterator[str]:
    """Yield each address that a request to any of the APIs would have its endpoint read."""
    unseen = [request]
    while unseen:
        value = unseen.pop()
        if isinstance(value, list):
            unseen += value
        elif isinstance(value, dict):
            yield from _own_addresses(value)
            # A call's arguments are only text to the endpoint.
            is_call = value.get("type") == "tool_use"
            unseen += (member for name, member in value.items() if not (is_call and name == "input"))


def _own_addresses(part: Json) -> Iterator[str]:
    # Whatever the part's type, since vLLM may go by its fields.
    for field in _ADDRESS_FIELDS if part.get("type") != "url" else ("url", *_ADDRESS_FIELDS):
        address = part.get(field)
        if isinstance(address, dict):
            address = address.get("url")
        if isinstance(address, str) and address[:5].lower() != "data:":
            yield address


def _is_picture(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") == "image_url"
