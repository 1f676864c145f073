"""Export scored rollouts as TRL's conversational datasets, for SFT or as preference pairs, or their tasks."""

import asyncio
import contextlib
import hashlib
import json
import os
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import dropwhile, pairwise, takewhile
from pathlib import Path
from typing import NamedTuple

from ng_core.atomic import atomic_write
from ng_core.config.command_options import ExportOptions
from ng_core.config.load import MeshConfig
from ng_core.jsontext import MAX_NESTING, Json, dumps, loads_within
from ng_core.protocol.apis import as_chat
from ng_core.protocol.apis.bodies import without_chat_fields
from ng_core.protocol.conversation import ENVIRONMENT_ROLES
from ng_core.protocol.errors import MeshError, RunError, UsageError
from ng_core.protocol.responses import as_items
from rollmesh.collect.as_shown import as_shown
from rollmesh.collect.ownership import is_exported_chat, refuse_foreign_export_target, refuse_needed_export_target
from rollmesh.collect.task_choice import TaskChoice
from rollmesh.results.names import stem_of
from rollmesh.results.rows import PASS, failure_of, reward_or_part
from rollmesh.results.saved_rollouts import SavedRollouts
from rollmesh.used_settings import typed_settings

_UNCUT = ("completed", "unknown")
_MESSAGE_FIELDS = ("content", "reasoning_content", "tool_calls", "tool_call_id", "name")


class Exported(NamedTuple):
    path: Path
    # How many rollouts were read, written, and left out for each reason.
    counts: Counter[str]


async def export(source: Path, config: MeshConfig) -> Exported:
    settings = config.settings
    options = config.settings.export
    if options.format != "tasks" and "input_jsonl_fpath" in typed_settings(config):
        raise UsageError("input_jsonl_fpath names the run's dataset, which only export.format=tasks reads")
    with SavedRollouts(source, settings) as saved:
        target = settings.output_jsonl_fpath or source.with_name(f"{stem_of(source)}_{options.format}.jsonl")
        if os.path.exists(target) and (target.samefile(source) or not target.is_file()):
            raise UsageError(f"{target} is the input, or no plain file; choose another +output_jsonl_fpath")
        choice = TaskChoice(saved, config, target) if options.format == "tasks" else None
        if os.path.exists(target):
            refuse_needed_export_target(target, source)
            refuse_foreign_export_target(target, choice.replaceable_lines() if choice else is_exported_chat)
        if os.path.exists(target) and not settings.overwrite:
            raise UsageError(f"{target} exists; pass +overwrite=true, or choose another +output_jsonl_fpath")
        if choice:
            await _write(target, choice.rows(), dumps)
            return Exported(target, choice.counts)
        if options.format == "sft" and options.min_reward is None:
            options = options.model_copy(update={"min_reward": settings.pass_reward})
        selection = Selection(saved, options)
        chats = selection.pairs() if options.format == "preference" else selection.examples()
        await _write(target, chats, _for_arrow)
    return Exported(target, selection.counts)


class Selection:
    """Both formats yield None for a line that gives nothing yet, so that the writer can be interrupted."""

    def __init__(self, saved: SavedRollouts, options: ExportOptions) -> None:
        self._saved = saved
        self._options = options
        self.counts: Counter[str] = Counter({"Rollouts": 0})

    def examples(self) -> Iterator[Json | None]:
        least = PASS if self._options.min_reward is None else self._options.min_reward
        for _, record, chat in self._usable():
            if chat and self._accepts(record, least):
                yield {"messages": chat["prompt"] + chat["reply"], "tools": chat["tools"]}
            else:
                yield None
        self._require_some()

    def pairs(self) -> Iterator[Json | None]:
        """Each task's best rollout against its worst. Only their rewards and offsets are held."""
        extremes: dict[bytes, tuple[tuple[float, int], tuple[float, int]]] = {}
        for offset, record, chat in self._usable():
            if chat:
                # Tasks may share a prompt, and in joined files an index.
                task = [record.get("_ng_task_index"), record.get("agent_ref"), chat["prompt"], chat["tools"]]
                key = hashlib.blake2b(dumps(task), digest_size=16).digest()
                this = (record["reward"], offset)
                worst, best = extremes.get(key, (this, this))
                extremes[key] = min(worst, this), max(best, this)
            yield None
        for worst, best in extremes.values():
            if worst[0] == best[0]:
                self.counts["Tasks whose rewards are all equal"] += 1
            elif self._accepts(record := self._saved.at(best[1]), self._options.min_reward):
                chosen, rejected = (as_shown(_chat(one), one) for one in (record, self._saved.at(worst[1])))
                replies = {"chosen": _to_last_reply(chosen["reply"]), "rejected": _to_last_reply(rejected["reply"])}
                yield {"prompt": chosen["prompt"], **replies, "tools": chosen["tools"]}
        self._require_some()

    def _usable(self) -> Iterator[tuple[int, Json, Json | None]]:
        wanted = _UNCUT if self._options.terminations is None else self._options.terminations
        for _, offset, record in self._saved:
            self.counts["Rollouts"] += 1
            try:
                if failure_of(record):
                    raise UsageError("marked as failed, so its reward is no score")
                if (ending := _termination_of(record)) not in wanted:
                    raise UsageError(f"ended by {ending}, which is not among export.terminations")
                yield offset, record, as_shown(_chat(record), record)
            except (MeshError, UsageError) as error:
                self.counts[f"Left out: {str(error).partition(', through which')[0][:100]}"] += 1
                yield offset, record, None

    def _accepts(self, record: Json, least: float | None) -> bool:
        part = self._options.part
        value = reward_or_part(record, part)
        if value is None:
            self.counts[f"Left out: without the part {part}"] += 1
            return False
        if least is not None and value < least:
            what = f"The part {part}" if part else "Reward"
            self.counts[f"{what} below {least:g} (export.min_reward)"] += 1
            return False
        self.counts["Written"] += 1
        if part is None and self._options.format == "sft":
            self._count_parts_at_zero(record)
        return True

    def _count_parts_at_zero(self, record: Json) -> None:
        """A wrong answer can pass on its other parts, such as its format."""
        parts = record.get("rewards")
        if isinstance(parts, dict):
            self.counts.update(f"Written with {name} at 0 (export.part)" for name in parts if parts[name] == 0)

    def _require_some(self) -> None:
        if not self.counts["Written"]:
            counts = "".join(f"\n  {name}: {count}" for name, count in self.counts.items())
            left_out = sum(count for name, count in self.counts.items() if name.startswith("Left out"))
            if left_out == self.counts["Rollouts"]:
                hint = ""
            elif self._options.format == "preference":
                hint = "Pairs need several rollouts of a task: collect with +num_repeats=4."
            else:
                hint = "If a right answer can earn less than 1, set +pass_reward."
            raise RunError(f"there is nothing to export{counts}\n{hint}".rstrip())


def _termination_of(record: Json) -> str:
    """Another system's agent does not say, but its response may."""
    ending = record.get("termination") or "unknown"
    response = record["response"]
    if ending == "unknown" and (response.get("status") == "incomplete" or response.get("incomplete_details")):
        reason = (response.get("incomplete_details") or {}).get("reason")
        return "content_filter" if reason == "content_filter" else "max_output_tokens"
    return str(ending)


def _chat(record: Json) -> Json:
    request = record["responses_create_params"]
    response = record["response"]
    if record.keys() >= {"solvers", "picked"}:
        raise UsageError("a solver_judge's reply does not answer the row's prompt")
    if last_call := response.get("last_call"):
        prompt, reply, tools = _as_last_seen(last_call)
    else:
        # The agent adds the environment's tools, which only the response shows.
        given = {name: response.get(name) or request.get(name) or [] for name in ("tools", "instructions")}
        # An environment's opening turn is part of what the model was asked.
        opening = list(takewhile(lambda item: item.get("role") in ENVIRONMENT_ROLES, response["output"]))
        asked = as_chat.request(given | {"input": as_items(request["input"]) + opening})
        prompt = asked["messages"]
        reply = _messages_of(response["output"][len(opening) :])
        tools = asked.get("tools")
        if any(one["role"] == two["role"] == "assistant" and not one.get("tool_calls") for one, two in pairwise(reply)):
            raise UsageError("what the model was told between its replies was not saved")
    if not reply:
        raise UsageError("the model said nothing")
    if any(one.get("tool_calls") and two["role"] != "tool" for one, two in pairwise(reply)):
        raise UsageError("its tools' results were not saved")
    # As text, because Arrow would give all schemas one shape and fill the gaps with nulls. TRL parses it.
    listed = json.dumps(tools or None, ensure_ascii=False)
    return {"prompt": list(map(_message, prompt)), "reply": list(map(_message, reply)), "tools": listed}


def _to_last_reply(messages: list[Json]) -> list[Json]:
    """An environment's last word, such as "You win", would tell the better of a pair from the worse."""
    return list(dropwhile(lambda message: message["role"] in ENVIRONMENT_ROLES, reversed(messages)))[::-1]


def _as_last_seen(call: Json) -> tuple[list[Json], list[Json], list[Json] | None]:
    """The prompt, the rest of the conversation and the tools, for an agent that writes its own prompts."""
    if "input" in call:
        items = without_chat_fields(as_items(call["input"]))
        call = call | as_chat.request(
            {name: call.get(name) or [] for name in ("tools", "instructions")} | {"input": items}
        )
    elif "messages" not in call:
        raise UsageError("the model was called through the Completions API, which has no chat form")
    messages = call["messages"] + _messages_of(call["output"])
    prompt = list(takewhile(lambda message: message["role"] != "assistant", messages))
    return prompt, messages[len(prompt) :], call.get("tools")


def _messages_of(output: list[Json]) -> list[Json]:
    return list(as_chat.request({"input": without_chat_fields(output)})["messages"])


def _message(message: Json) -> Json:
    """Chat templates want content as text, and arguments as an object where the model wrote a valid one."""
    for function in (call["function"] for call in message.get("tool_calls") or ()):
        with contextlib.suppress(ValueError, AttributeError):
            arguments = loads_within(function["arguments"].encode() or b"{}", MAX_NESTING)
            if isinstance(arguments, dict) and _survives_loading(arguments):
                function["arguments"] = arguments
    kept = {name: value for name, value in message.items() if name in _MESSAGE_FIELDS and value}
    return {"role": message["role"], "content": ""} | kept


def _survives_loading(value: object) -> bool:
    """`load_dataset` refuses integers of more than 64 bits, and rounds to ten decimals. Text keeps such numbers."""
    if isinstance(value, dict | list):
        return all(map(_survives_loading, value.values() if isinstance(value, dict) else value))
    if isinstance(value, float):
        return abs(value) < 1e16 and round(value, 10) == value
    return not isinstance(value, int) or -(2**63) <= value < 2**63


def _for_arrow(row: Json) -> bytes:
    """Arrow refuses a lone surrogate, so one becomes "?"."""
    return json.dumps(row, ensure_ascii=False).encode(errors="replace")


async def _write(target: Path, rows: Iterator[Json | None], encode: Callable[[Json], bytes]) -> None:
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(target, concurrent=True) as file:
            for count, row in enumerate(rows):
                if row is not None:
                    file.write(encode(row) + b"\n")
                if count % 256 == 0:
                    await asyncio.sleep(0)
    except OSError as error:
        raise RunError(f"can't write {target}: {error.strerror}") from None
