"""Export scored rollouts as TRL's conversational datasets, for SFT or as preference pairs."""

import asyncio
import contextlib
import hashlib
import json
import os
from collections import Counter
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from ng_core.config.load import MeshConfig
from ng_core.config.settings import ExportOptions
from ng_core.jsontext import MAX_NESTING, Json, dumps, loads_within
from ng_core.protocol.apis import as_chat
from ng_core.protocol.apis.bodies import TOKEN_FIELDS
from ng_core.protocol.errors import MeshError, RunError, UsageError
from rollmesh.collect.ownership import refuse_foreign_export_target
from rollmesh.results.rows import PASS, failure_of
from rollmesh.results.saved_rollouts import SavedRollouts

_UNCUT = ("completed", "unknown")


class Exported(NamedTuple):
    path: Path
    # How many rollouts were read, written, and left out for each reason.
    counts: Counter[str]


async def export(source: Path, config: MeshConfig) -> Exported:
    settings, options = config.settings, config.settings.export
    with SavedRollouts(source, settings) as saved:
        target = settings.output_jsonl_fpath or source.with_name(f"{source.stem}_{options.format}.jsonl")
        if os.path.exists(target) and (target.samefile(source) or not target.is_file()):
            raise UsageError(f"{target} is the input, or no plain file; choose another +output_jsonl_fpath")
        if os.path.exists(target):
            refuse_foreign_export_target(target, source)
        if os.path.exists(target) and not settings.overwrite:
            raise UsageError(f"{target} exists; pass +overwrite=true, or choose another +output_jsonl_fpath")
        selection = Selection(saved, options)
        await _write(target, selection.pairs() if options.format == "preference" else selection.examples())
    return Exported(target, selection.counts)


class Selection:
    """Both formats yield None for a line that gives nothing yet, so that the writer can be interrupted."""

    def __init__(self, saved: SavedRollouts, options: ExportOptions) -> None:
        self._saved, self._options = saved, options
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
                key, this = hashlib.blake2b(dumps(task), digest_size=16).digest(), (record["reward"], offset)
                worst, best = extremes.get(key, (this, this))
                extremes[key] = min(worst, this), max(best, this)
            yield None
        for worst, best in extremes.values():
            if worst[0] == best[0]:
                self.counts["Tasks whose rewards are all equal"] += 1
            elif self._accepts(record := self._saved.at(best[1]), self._options.min_reward):
                chosen, rejected = _chat(record), _chat(self._saved.at(worst[1]))
                replies = {"chosen": chosen["reply"], "rejected": rejected["reply"]}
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
                yield offset, record, _chat(record)
            except (MeshError, UsageError) as error:
                self.counts[f"Left out: {str(error).partition(', through which')[0][:100]}"] += 1
                yield offset, record, None

    def _accepts(self, record: Json, least: float | None) -> bool:
        if least is not None and record["reward"] < least:
            self.counts[f"Reward below {least:g} (export.min_reward)"] += 1
            return False
        self.counts["Written"] += 1
        return True

    def _require_some(self) -> None:
        if not self.counts["Written"]:
            counts = "".join(f"\n  {name}: {count}" for name, count in self.counts.items())
            hint = "\nPairs need several rollouts of a task: collect with +num_repeats=4."
            raise RunError(f"there is nothing to export{counts}{hint * (self._options.format == 'preference')}")


def _termination_of(record: Json) -> str:
    """Another system's agent does not say, but its response may."""
    ending, response = record.get("termination") or "unknown", record["response"]
    if ending == "unknown" and (response.get("status") == "incomplete" or response.get("incomplete_details")):
        reason = (response.get("incomplete_details") or {}).get("reason")
        return "content_filter" if reason == "content_filter" else "max_output_tokens"
    return str(ending)


def _chat(record: Json) -> Json:
    request, response = record["responses_create_params"], record["response"]
    if record.keys() >= {"solvers", "picked"}:
        raise UsageError("a solver_judge's reply does not answer the row's prompt")
    # The agent adds the environment's tools, which only the response shows.
    given = {name: response.get(name) or request.get(name) or [] for name in ("tools", "instructions")}
    asked, said = as_chat.request(given | {"input": request["input"]}), as_chat.request({"input": response["output"]})
    reply, tools = said["messages"], asked.get("tools")
    if not reply:
        raise UsageError("the model said nothing")
    if any(one.get("tool_calls") and two["role"] != "tool" for one, two in pairwise(reply)):
        raise UsageError("its tools' results were not saved")
    # As text, because Arrow would give all schemas one shape and fill the gaps with nulls. TRL parses it.
    listed = json.dumps(tools or None, ensure_ascii=False)
    return {"prompt": list(map(_message, asked["messages"])), "reply": list(map(_message, reply)), "tools": listed}


def _message(message: Json) -> Json:
    """Chat templates want content as text, and arguments as an object where the model wrote a valid one."""
    for function in (call["function"] for call in message.get("tool_calls", ())):
        with contextlib.suppress(ValueError, AttributeError):
            if isinstance(arguments := loads_within(function["arguments"].encode() or b"{}", MAX_NESTING), dict):
                function["arguments"] = arguments
    return {name: value or "" for name, value in message.items() if name not in TOKEN_FIELDS}


async def _write(target: Path, rows: Iterator[Json | None]) -> None:
    draft = target.with_name(f".{target.name}.{os.getpid()}.draft")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        # Arrow refuses a lone surrogate, so one becomes "?".
        with draft.open("w", encoding="utf-8", errors="replace") as file:
            for count, row in enumerate(rows):
                if row:
                    print(json.dumps(row, ensure_ascii=False), file=file)
                if count % 256 == 0:
                    await asyncio.sleep(0)
        draft.replace(target)
    except OSError as error:
        raise RunError(f"can't write {target}: {error.strerror}") from None
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()
