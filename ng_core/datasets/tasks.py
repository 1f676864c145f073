"""Turns a row of any accepted shape into NeMo Gym's."""

import re
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from ng_core.datasets.columns import Columns, MissingColumn
from ng_core.datasets.media import attach_pictures
from ng_core.datasets.options import DatasetOptions, OptionalPrompt
from ng_core.datasets.published import read_published
from ng_core.datasets.records import DecimalText
from ng_core.datasets.sharegpt import is_sharegpt, prompt_and_reply
from ng_core.jsontext import Json, as_text, loads_within
from ng_core.pictures import picture_part
from ng_core.protocol.errors import describe_invalid, did_you_mean
from ng_core.protocol.responses import ResponsesRequest, text_of, without_nulls
from ng_core.protocol.rows import OUTPUT_FIELDS, keep_aside

PARAMS = "responses_create_params"
PROMPT_COLUMNS = ("prompt", "question", "problem", "query", "messages", "conversations")
ANSWER_COLUMNS = ("expected_answer", "answer", "ground_truth", "reward_model.ground_truth")
KNOWN_COLUMNS = frozenset({PARAMS, "tools", *PROMPT_COLUMNS, *ANSWER_COLUMNS})

ROLES = ("system", "developer", "user", "assistant", "tool")
MESSAGES_AS_TEXT = re.compile(r"""\[\s*\{\s*["'](role|content|from|value)["']\s*:""")


def normalise(row: Json, options: DatasetOptions, max_nesting: int, folder: Path | None = None) -> Json:
    """Add the request and `expected_answer` to a row, in place, or raise ValueError.

    Only a row from a dataset's `folder` may name pictures' files.
    """
    columns = Columns(row)
    given = decoded(PARAMS, row.get(PARAMS), max_nesting)
    if given is not None and not isinstance(given, dict):
        raise ValueError(f"{PARAMS} must be an object with 'input'")
    # A user who names columns has a reading of their own.
    is_as_published = given is None and not (options.prompt_column or options.prompt_template or options.answer_column)
    published = read_published(columns) if is_as_published else None
    reply = None
    if "input" not in (given or ()) and not published and _does_without_prompt(columns, options):
        params: Json = {**(given or {}), "input": []}
    elif given is None or options.prompt_column or options.prompt_template:
        prompt: Any
        name, prompt = ("prompt", published.prompt) if published else _find_prompt(row, columns, options)
        if isinstance(prompt, str) and not options.prompt_template and MESSAGES_AS_TEXT.match(prompt):
            prompt = decoded(name, prompt, max_nesting)
        if is_sharegpt(prompt):
            prompt, reply = prompt_and_reply(prompt, row.get("system"))
        params = {**(given or {}), **_plain_request(row, name, prompt, max_nesting)}
    else:
        params = _checked(given, PARAMS)
    if given and params is not given:
        _checked(params, PARAMS)
    attach_pictures(row, params, options.image_column, folder)

    answer = find_answer(columns, options)
    if published and published.answer:
        answer = ("the right option", published.answer)
    elif answer is None and not options.answer_column and not is_blank(reply):
        answer = ("the last reply", reply)
    if options.answer_column and answer is None:
        raise ValueError(f"no answer: '{options.answer_column}' is empty")

    for name in sorted(row.keys() & OUTPUT_FIELDS):
        keep_aside(row, name)
    if PARAMS in row and params is not given:
        keep_aside(row, PARAMS)
    row[PARAMS] = params
    if published and published.options:
        if "options" in row:
            keep_aside(row, "options")
        row["options"] = published.options
    if answer and answer[0] != "expected_answer":
        if "expected_answer" in row:
            keep_aside(row, "expected_answer")
        row["expected_answer"] = answer[1]
    if answer and isinstance(answer[1], DecimalText):
        row["expected_answer_is_decimal"] = True
    return row


def find_answer(columns: Columns, options: DatasetOptions) -> tuple[str, Any] | None:
    named = options.answer_column
    found = [columns.require(named, "answer_column")] if named else columns.present(ANSWER_COLUMNS)
    return next((column for column in found if not is_blank(column[1])), None)


def _does_without_prompt(columns: Columns, options: DatasetOptions) -> bool:
    if not isinstance(options, OptionalPrompt) or options.prompt_column or options.prompt_template:
        return False
    return all(is_blank(value) or value == [] for _, value in columns.present(PROMPT_COLUMNS))


def is_blank(value: Any) -> bool:
    # pandas writes a missing value as NaN, the one value that differs from itself.
    return not value.strip() if isinstance(value, str) else value is None or value != value


def decoded(name: str, value: Any, max_nesting: int) -> Any:
    """A structured value, which a table may hold as JSON text."""
    if is_blank(value):
        return None
    try:
        return loads_within(value.encode(errors="surrogatepass"), max_nesting) if isinstance(value, str) else value
    except ValueError as error:
        raise ValueError(f"'{name}' holds text that is not valid JSON: {error}") from None


def _checked(params: Json, origin: str) -> Json:
    try:
        ResponsesRequest.model_validate(params)
    except ValidationError as error:
        raise ValueError(f"{origin}: {describe_invalid(error)}") from None
    return params


def _find_prompt(row: Json, columns: Columns, options: DatasetOptions) -> tuple[str, Any]:
    named = options.prompt_column
    found = [columns.require(named, "prompt_column")] if named else columns.present(PROMPT_COLUMNS)
    if options.prompt_template:
        return "prompt_template", columns.fill(options.prompt_template, named)
    name = None
    for name, value in found:
        if not is_blank(value) and value != []:
            return name, value
    if name:
        raise ValueError(f"no prompt: '{name}' is empty")
    raise MissingColumn(
        f"no prompt among the columns ({', '.join(row)[:200]}); "
        f"set prompt_column, or name one {', '.join(PROMPT_COLUMNS)} or {PARAMS}"
    )


def _plain_request(row: Json, name: str, prompt: Any, max_nesting: int) -> Json:
    if isinstance(prompt, str):
        params = {"input": [{"role": "user", "content": prompt}]}
    elif isinstance(prompt, list) and all(isinstance(message, dict) for message in prompt):
        params = _checked({"input": _items(name, prompt)}, name)
    else:
        raise ValueError(f"'{name}' must be text, or a list of messages with 'role' and 'content'")
    if "tools" in row and (tools := decoded("tools", row["tools"], max_nesting)):
        flat = [_flat_tool(tool) for tool in tools] if isinstance(tools, list) else tools
        params = _checked({**params, "tools": flat}, "column 'tools'")
    return params


def _flat_tool(tool: Any) -> Any:
    if not isinstance(tool, dict):
        return tool
    nested = tool.get("function")
    return {"type": "function", **without_nulls(nested if isinstance(nested, dict) else tool)}


def _items(name: str, messages: list[Json]) -> list[Json]:
    """Chat messages as Responses items. Those that already are pass through."""
    if messages[-1].get("role") == "assistant":
        raise ValueError(f"'{name}' ends with the assistant's reply; remove it, or write the row with {PARAMS}")
    items: list[Json] = []
    unanswered: list[Any] = []
    for message in map(without_nulls, messages):
        role = message.get("role")
        content = message.get("content")
        calls = message.get("tool_calls") or []
        if not isinstance(calls, list) or not all(isinstance(call, dict) for call in calls):
            raise ValueError(f"'{name}': tool_calls must be a list of objects")
        if role is not None and role not in ROLES:
            raise ValueError(f"'{name}': unknown role '{role}'{did_you_mean(str(role), ROLES)}")
        if role == "tool":
            # Datasets written for chat templates have no call ids, and answer calls in order.
            call_id = message.get("tool_call_id") or next(iter(unanswered), None)
            unanswered = [other for other in unanswered if other != call_id]
            items.append({"type": "function_call_output", "call_id": call_id, "output": _tool_output(content)})
        elif role is None or "type" in message:
            items.append(message)
        elif content or not calls:
            parts = [response_part(part, role) for part in content] if isinstance(content, list) else content
            items.append({"role": role, "content": parts})
        for call in calls:
            function = _flat_tool(call)
            unanswered.append(call.get("id") or f"call_{len(items)}")
            called = {"name": function.get("name"), "arguments": _as_text(function.get("arguments", {}))}
            items.append({"type": "function_call", "call_id": unanswered[-1], **called})
    return items


def _tool_output(content: Any) -> Any:
    kinds = [part.get("type") for part in content if isinstance(part, dict)] if isinstance(content, list) else []
    if any(kind in ("image", "image_url", "input_image") for kind in kinds):
        return [response_part(part, "tool") for part in content]
    return _as_text(content)


def _as_text(value: Any) -> str:
    if isinstance(value, list) and value and all(isinstance(part, dict) and "text" in part for part in value):
        return text_of(value)
    return as_text(value)


def response_part(part: Any, role: str) -> Any:
    kind = part.get("type") if isinstance(part, dict) else None
    if kind == "text":
        return {"type": "output_text" if role == "assistant" else "input_text", "text": part.get("text")}
    if kind == "image_url" and isinstance(image := part.get("image_url"), dict):
        return picture_part(image.get("url", ""), image.get("detail"))
    if kind == "image_url" and isinstance(image, str):
        return picture_part(image)
    return part
