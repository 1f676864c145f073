"""OpenEnv's actions as tools, and its replies as text or as the model's mistake. No I/O."""

import re
from collections.abc import Collection
from typing import Any

from ng_core import ToolError
from ng_core.config.tree import leaves
from ng_core.jsontext import Json, dumps
from ng_core.protocol.error_types import ErrorType
from ng_core.protocol.errors import MeshError, describe_problems, did_you_mean
from resources_servers.openenv.connection import Refusal

LIST_TOOLS = {"type": "list_tools"}
# FastMCP puts this before an exception that a tool did not mean for its caller.
_UNEXPECTED_EXCEPTION = "Error calling tool"


def is_mcp(action_schema: Json) -> bool:
    """Whether its actions are calls of MCP tools. Such an environment may also declare the bare base class."""
    fields = action_schema.get("properties", {})
    return fields.get("type", {}).get("const") == "call_tool" or action_schema.get("title") == "Action"


def step_tool(action_schema: Json) -> Json:
    """The tool whose arguments are an action. Every action has `metadata`, which is not for the model."""
    fields = {name: field for name, field in action_schema.get("properties", {}).items() if name != "metadata"}
    parameters = {name: part for name, part in action_schema.items() if name not in ("title", "description")}
    description = f"Take one action in the environment. {action_schema.get('description', '')}".strip()
    return {"name": "step", "description": description, "parameters": parameters | {"properties": fields}}


def mcp_tools(listing: Json) -> list[Json]:
    """OpenEnv reports a listing that has failed as one without tools."""
    if not listing.get("tools"):
        raise MeshError(ErrorType.ENVIRONMENT_ERROR, f"the environment lists no tools: {dumps(listing).decode()[:500]}")
    return [
        {"name": tool["name"], "description": tool["description"], "parameters": tool["input_schema"]}
        for tool in listing["tools"]
    ]


def observation_text(observation: Json, hidden_fields: Collection[str]) -> str:
    shown = _without(observation, hidden_fields)
    if not shown.get("metadata"):
        shown.pop("metadata", None)
    return dumps(shown).decode()


def require_hidden_fields(observation: Json, hidden_fields: Collection[str]) -> None:
    """A misspelt name would leave the answer in view."""
    names = {"metadata", *observation, *(str(name) for path, _ in leaves(observation) for name in path)}
    for name in sorted(set(hidden_fields) - names):
        message = f"hidden_fields: the first observation has no field '{name}'{did_you_mean(name, names)}"
        raise MeshError(ErrorType.BAD_CONFIG, message)


def _without(value: Any, names: Collection[str]) -> Any:
    if isinstance(value, dict):
        return {name: _without(member, names) for name, member in value.items() if name not in names}
    return [_without(member, names) for member in value] if isinstance(value, list) else value


def mcp_result_text(observation: Json, mistake_pattern: str | None) -> str:
    """An error that is the model's mistake is a result too, and its step may have a reward."""
    if error := observation.get("error"):
        message = error["message"]
        is_outage = error["error_type"] in ("timeout", "transport_error")
        if (is_outage or message.startswith(_UNEXPECTED_EXCEPTION)) and not _matches(mistake_pattern, message):
            raise MeshError(ErrorType.ENVIRONMENT_ERROR, f"the environment's tool failed: {message}")
        return dumps({"error": message}).decode()
    result = observation.get("result")
    if not (isinstance(result, dict) and isinstance(result.get("content"), list)):
        return result if isinstance(result, str) else dumps(result).decode()
    if other := next((part["type"] for part in result["content"] if part["type"] != "text"), None):
        message = f"a tool gave a result of type {other}, and only text can be passed on to the model"
        raise MeshError(ErrorType.ENVIRONMENT_ERROR, message)
    return "\n".join(part["text"] for part in result["content"]) or dumps(result.get("structured_content")).decode()


def blame(refusal: Refusal, action: Json, action_schema: Json, mistake_pattern: str | None) -> ToolError | MeshError:
    """OpenEnv uses one code for an action that is not valid and for an observation that the environment got wrong."""
    if refusal.code == "VALIDATION_ERROR" and refusal.errors:
        fields = {*action, *action_schema.get("properties", ())}
        if all(_is_about(action, fields, problem) for problem in refusal.errors):
            return ToolError(f"the action is not valid: {describe_problems(refusal.errors)}")
    if refusal.code == "EXECUTION_ERROR" and _matches(mistake_pattern, refusal.message):
        return ToolError(refusal.message)
    return refusal.as_failure()


def _is_about(action: Json, fields: set[str], problem: Json) -> bool:
    names_a_field = not problem["loc"] or problem["loc"][0] in fields
    return names_a_field and _holds(action, problem.get("input"))


def _holds(value: Any, part: Any) -> bool:
    members = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return bool(value == part) or any(_holds(member, part) for member in members)


def _matches(pattern: str | None, message: str) -> bool:
    return pattern is not None and re.search(pattern, message) is not None
