"""Pieces of OpenAI bodies that both directions of translation, and the local models, build on."""

import functools
import secrets
import time
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from ng_core.jsontext import Json
from ng_core.protocol.body import Body
from ng_core.protocol.errors import MeshError, bad_request

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

# NeMo Gym's names. They stand on a chat message, or on the last item of a response.
TOKEN_FIELDS = ("prompt_token_ids", "generation_token_ids", "generation_log_probs")
# A provider may refuse a turn that comes back without its own fields, so a translated turn carries them.
# On a turn's first item: the chat message's further fields. On a call: the tool call's.
MESSAGE_FIELDS = "chat_message_fields"
CALL_FIELDS = "chat_call_fields"
# On a chat message: the items that it was made from.
RESPONSE_ITEMS = "response_items"
# Parameters that have the same name and meaning in both.
SHARED = frozenset(
    {"model", "temperature", "top_p", "parallel_tool_calls", "metadata", "store", "user", "service_tier"}
    | {"safety_identifier", "prompt_cache_key", "prompt_cache_retention"}
)
# A chat request's bookkeeping for hosted APIs, which changes no token.
BOOKKEEPING = frozenset(
    {"metadata", "store", "user", "service_tier", "safety_identifier", "stream_options"}
    | {"prompt_cache_key", "prompt_cache_retention"}
)


class ChatMessage(Body):
    role: str
    content: str | list[Json] | None = None
    tool_calls: list[Json] | None = None


def without(fields: Json, *names: str) -> Json:
    return {name: value for name, value in fields.items() if name not in names}


def without_chat_fields(items: list[Json]) -> list[Json]:
    """The items for any reader but the chat endpoint that they came from."""
    return [without(item, MESSAGE_FIELDS, CALL_FIELDS) for item in items]


def unsupported(what: str, api: str) -> MeshError:
    return bad_request(f"{what} has no equivalent in {api}, through which this model is called")


def refusing_malformed(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """The request models check a body's outline. A part below that which lacks a field is the caller's error too."""

    @functools.wraps(function)
    def checked(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        try:
            return function(*args, **kwargs)
        except KeyError as error:
            raise bad_request(f"a message, tool or format lacks {error}") from None
        except (TypeError, AttributeError):
            raise bad_request("a message, tool or format has the wrong shape") from None

    return checked


def chat_choice(index: int, text: str, calls: list[tuple[str, str]], cut: bool) -> Json:
    """A call is a name and its arguments as JSON text."""
    message: Json = {"role": "assistant", "content": text if text or not calls else None}
    if calls:
        functions = ({"name": name, "arguments": arguments} for name, arguments in calls)
        message["tool_calls"] = [{"id": new_id("call"), "type": "function", "function": f} for f in functions]
    finish = "length" if cut else "tool_calls" if calls else "stop"
    return {"index": index, "message": message, "finish_reason": finish, "logprobs": None}


def completion(id: str, model: str, choices: list[Json], read: int, written: int) -> Json:
    usage = {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}
    about = {"id": id, "object": "chat.completion", "created": int(time.time()), "model": model}
    return about | {"choices": choices, "usage": usage}


def new_id(prefix: str) -> str:
    return f"{prefix}_{secrets.token_hex(12)}"
