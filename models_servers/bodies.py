"""Pieces of OpenAI bodies that both directions of translation, and the local models, build on."""

import functools
import secrets
import time
from collections.abc import Callable

from ng_core.errors import MeshError, bad_request
from ng_core.jsontext import Json

# Parameters that have the same name and meaning in both.
SHARED = frozenset(
    {"model", "temperature", "top_p", "parallel_tool_calls", "metadata", "store", "user", "service_tier"}
    | {"safety_identifier", "prompt_cache_key", "prompt_cache_retention"}
)


def unsupported(what: str, api: str) -> MeshError:
    return bad_request(f"{what} can't be used with this model, which speaks only {api}")


def refusing_malformed(translate: Callable[[Json], Json]) -> Callable[[Json], Json]:
    """The request models check a body's outline. A part below that which lacks a field is the caller's error too."""

    @functools.wraps(translate)
    def checked(request: Json) -> Json:
        try:
            return translate(request)
        except KeyError as error:
            raise bad_request(f"a message, tool or format lacks {error}") from None
        except (TypeError, AttributeError):
            raise bad_request("a message, tool or format has the wrong shape") from None

    return checked


def completion(model: str, text: str, calls: list[tuple[str, str]], cut: bool, read: int, written: int) -> Json:
    """A Chat Completions reply from a model that runs in this process. A call is a name and JSON text."""
    message: Json = {"role": "assistant", "content": text if text or not calls else None}
    if calls:
        functions = ({"name": name, "arguments": arguments} for name, arguments in calls)
        message["tool_calls"] = [{"id": new_id("call"), "type": "function", "function": f} for f in functions]
    finish = "length" if cut else "tool_calls" if calls else "stop"
    return {
        "id": new_id("chatcmpl"),
        "object": "chat.completion",
        "created": int(time.time()),
        "model": model,
        "choices": [{"index": 0, "message": message, "finish_reason": finish, "logprobs": None}],
        "usage": {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written},
    }


def new_id(prefix: str) -> str:
    return f"{prefix}_{secrets.token_hex(12)}"
