"""Between tau2's chat messages and the Responses API. No I/O, and no tau2."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from pydantic import BaseModel, StrictBool, ValidationError

from ng_core import OutputItem, Response
from ng_core.jsontext import Json, loads
from ng_core.protocol.error_types import ErrorType
from ng_core.protocol.errors import MeshError, describe_invalid
from ng_core.protocol.responses import text_of
from resources_servers.grading.answers import without_thinking


@dataclass
class ModelTurn:
    """One reply of a model. For tau2 that is one message, however many tools it calls."""

    text: str = ""
    calls: list[OutputItem] = field(default_factory=list)
    # In the order of the calls.
    results: list[str] = field(default_factory=list)


def turns_with_calls(items: Sequence[OutputItem]) -> list[ModelTurn]:
    """The model's replies whose calls have all been answered."""
    turns = [ModelTurn()]
    for item in items:
        if item.type == "function_call_output":
            turns[-1].results.append(text_of(item.output))
            continue
        if turns[-1].results or item.is_environments_message:
            turns.append(ModelTurn())
        if item.type == "function_call":
            turns[-1].calls.append(item)
        elif item.type == "message" and not item.is_environments_message:
            turns[-1].text += text_of(item.content)
    return [turn for turn in turns if turn.calls and len(turn.calls) == len(turn.results)]


def last_reply(items: Sequence[OutputItem]) -> str:
    """What the model has written since it was last answered, by the user or by a tool."""
    text = ""
    for item in items:
        if item.type == "function_call_output" or item.is_environments_message:
            text = ""
        elif item.type == "message":
            text += text_of(item.content)
    return text


def arguments_of(call: OutputItem) -> Json | None:
    """None if they are no JSON object."""
    try:
        arguments = loads((call.arguments or "").strip().encode(errors="surrogatepass") or b"{}")
    except (ValueError, RecursionError):
        return None
    return arguments if isinstance(arguments, dict) else None


def responses_request(chat_messages: Sequence[Json], chat_tools: Sequence[Json]) -> Json:
    items: list[Json] = []
    for message in chat_messages:
        if message["role"] == "tool":
            result = {"call_id": message["tool_call_id"], "output": message["content"] or ""}
            items.append({"type": "function_call_output", **result})
        elif message["content"]:
            items.append({"role": message["role"], "content": message["content"]})
        for call in message.get("tool_calls") or ():
            items.append({"type": "function_call", "call_id": call["id"], **call["function"]})
    tools = [{"type": "function", "strict": False, **tool["function"]} for tool in chat_tools]
    return {"input": items, "tools": tools} if tools else {"input": items}


def user_reply(response: Response) -> ModelTurn:
    """A simulated user's fault is no fault of the policy. Its thoughts would give its instructions away."""
    turn = ModelTurn(without_thinking(response.output_text), response.tool_calls)
    if response.status == "incomplete":
        raise unusable_user("its reply was cut off")
    if not (turn.text or turn.calls):
        raise unusable_user("its reply is empty")
    if any(arguments_of(call) is None for call in turn.calls):
        raise unusable_user("it called a tool with arguments that are no JSON object")
    return turn


def unusable_user(reason: str) -> MeshError:
    return MeshError(ErrorType.ENVIRONMENT_ERROR, f"the simulated user failed: {reason}")


class _Ruling(BaseModel):
    expectedOutcome: str
    reasoning: str
    metExpectation: StrictBool


class _Rulings(BaseModel):
    results: list[_Ruling]


def judge_reply(response: Response, assertions: int) -> str:
    """The judge's JSON. tau2 would count an assertion as met if the judge left it out."""
    if response.status == "incomplete":
        raise MeshError(ErrorType.JUDGE_CUT_OFF, "the judge's reply was cut off")
    text = without_thinking(response.output_text)
    try:
        rulings = _Rulings.model_validate_json(text[text.find("{") : text.rfind("}") + 1])
    except ValidationError as error:
        message = f"the judge's reply is not what tau2 asks for: {describe_invalid(error)}"
        raise MeshError(ErrorType.JUDGE_UNREADABLE, message) from None
    if len(rulings.results) != assertions:
        message = f"the judge ruled on {len(rulings.results)} of {assertions} assertions"
        raise MeshError(ErrorType.JUDGE_UNREADABLE, message)
    return rulings.model_dump_json()
