"""Replies as server-sent events. A model passes on text as it has it; `finish` sends whatever is left."""

import itertools
import time
from collections import Counter
from dataclasses import dataclass
from typing import Literal

from ng_core.jsontext import Json, dumps
from ng_core.protocol.apis.as_responses import with_required_fields
from ng_core.protocol.apis.bodies import new_id
from ng_core.protocol.apis.open_responses import in_full
from ng_core.protocol.responses import text_of
from ng_core.server.call import SendEvent

Part = Literal["reasoning", "text"]


class Stream:
    def __init__(self, send_event: SendEvent, request: Json, response_id: str) -> None:
        self._send_event = send_event
        self._request = request
        self._id = response_id
        self._with_usage = (request.pop("stream_options", None) or {}).get("include_usage")
        self._sent: Counter[tuple[int, Part]] = Counter()

    async def advance(self, choice: int, part: Part, so_far: str) -> None:
        """Send what is new in `so_far`, which must start with all that was passed before."""
        if new := so_far[self._sent[choice, part] :]:
            self._sent[choice, part] = len(so_far)
            await self._delta(choice, part, new)

    async def finish(self, reply: Json) -> None:
        raise NotImplementedError

    async def _delta(self, choice: int, part: Part, text: str) -> None:
        raise NotImplementedError


class CompletionStream(Stream):
    chunk_type = "text_completion"

    async def finish(self, reply: Json) -> None:
        self._id = reply.get("id") or self._id
        for index, choice in enumerate(reply["choices"]):
            await self._finish_choice(index, choice)
        if self._with_usage:
            await self._chunk([], usage=reply.get("usage"))
        await self._send_event(b"data: [DONE]\n\n")

    async def _finish_choice(self, index: int, choice: Json) -> None:
        await self._chunk([choice | {"text": choice["text"][self._sent[index, "text"] :]}])

    async def _delta(self, choice: int, part: Part, text: str) -> None:
        await self._chunk([{"index": choice, "text": text, "finish_reason": None}])

    async def _chunk(self, choices: list[Json], **more: object) -> None:
        head = {"id": self._id, "object": self.chunk_type, "created": int(time.time()), "model": self._request["model"]}
        await self._send_event(b"data: %s\n\n" % dumps({**head, "choices": choices, **more}))


class ChatStream(CompletionStream):
    chunk_type = "chat.completion.chunk"

    def __init__(self, send_event: SendEvent, request: Json, response_id: str) -> None:
        super().__init__(send_event, request, response_id)
        self._begun: set[int] = set()

    async def _finish_choice(self, index: int, choice: Json) -> None:
        rest = {name: value for name, value in choice["message"].items() if value and name != "role"}
        await self.advance(index, "reasoning", rest.pop("reasoning_content", ""))
        await self.advance(index, "text", text_of(rest.pop("content", "")))
        if choice["message"].get("reasoning_content") == "":  # DeepSeek asks to see even that again.
            rest["reasoning_content"] = ""
        if "tool_calls" in rest:
            rest["tool_calls"] = [{"index": at, **call} for at, call in enumerate(rest["tool_calls"])]
        # OpenAI's client would count log-probs twice if they came in a choice's first chunk.
        await self._change(index, rest)
        await self._change(index, {}, finish_reason=choice.get("finish_reason"), logprobs=choice.get("logprobs"))

    async def _delta(self, choice: int, part: Part, text: str) -> None:
        await self._change(choice, {"content" if part == "text" else "reasoning_content": text})

    async def _change(self, index: int, delta: Json, **more: object) -> None:
        if index not in self._begun:
            self._begun.add(index)
            delta = {"role": "assistant", **delta}
        await self._chunk([{"index": index, "delta": delta, "finish_reason": None, **more}])


@dataclass(frozen=True)
class _ItemKind:
    """How the Responses API writes one kind of text."""

    # The item without its text.
    outline: Json
    # The item's field that lists its pieces.
    field: str
    piece_type: str
    piece_event: str
    text_event: str


_KINDS: dict[Part, _ItemKind] = {
    "reasoning": _ItemKind(
        outline={"type": "reasoning"},
        field="summary",
        piece_type="summary_text",
        piece_event="reasoning_summary_part",
        text_event="reasoning_summary_text",
    ),
    "text": _ItemKind(
        outline={"type": "message", "role": "assistant"},
        field="content",
        piece_type="output_text",
        piece_event="content_part",
        text_event="output_text",
    ),
}


@dataclass(frozen=True)
class _OpenItem:
    kind: _ItemKind
    id: str
    deltas: list[str]


class ResponsesStream(Stream):
    """Items go out one after another: each is closed before the next is opened."""

    def __init__(self, send_event: SendEvent, request: Json, response_id: str) -> None:
        super().__init__(send_event, request, response_id)
        self._numbers = itertools.count()
        self._started = False
        self._done: list[Json] = []
        self._open: _OpenItem | None = None

    async def finish(self, reply: Json) -> None:
        self._id = reply["id"]
        await self._start()
        for item in reply["output"][len(self._done) :]:
            part: Part = "reasoning" if item.get("type") == "reasoning" else "text"
            pieces = item.get(_KINDS[part].field)
            if isinstance(pieces, list) and len(pieces) == 1 and pieces[0].get("type") == _KINDS[part].piece_type:
                await self._open_item(part, item.get("id"))
                await self.advance(0, part, pieces[0]["text"])
                await self._close_item(item)
                self._sent.clear()
            else:
                await self._whole_item(item)
        status = "incomplete" if reply.get("status") == "incomplete" else "completed"
        await self._event(status, response=reply | {"output": self._done})
        await self._send_event(b"data: [DONE]\n\n")

    async def _delta(self, choice: int, part: Part, text: str) -> None:
        await self._start()
        await self._open_item(part, None)
        assert self._open
        self._open.deltas.append(text)
        await self._text_event(f"{_KINDS[part].text_event}.delta", delta=text, logprobs=[])

    async def _start(self) -> None:
        if not self._started:
            self._started = True
            response = with_required_fields({"id": self._id, "status": "in_progress", "output": []}, self._request)
            response = in_full(response, self._request)
            await self._event("created", response=response)
            await self._event("in_progress", response=response)

    async def _open_item(self, part: Part, item_id: str | None) -> None:
        kind = _KINDS[part]
        if self._open and self._open.kind is kind:
            return
        if self._open:
            previous = self._open.kind
            piece = {"type": previous.piece_type, "text": "".join(self._open.deltas)}
            await self._close_item(previous.outline | {previous.field: [piece]})
        self._open = _OpenItem(kind, item_id or new_id("rs" if part == "reasoning" else "msg"), [])
        item = kind.outline | {"id": self._open.id, "status": "in_progress", kind.field: []}
        await self._event("output_item.added", output_index=len(self._done), item=item)
        await self._text_event(
            f"{kind.piece_event}.added", part={"type": kind.piece_type, "text": "", "annotations": []}
        )

    async def _close_item(self, item: Json) -> None:
        assert self._open
        kind = self._open.kind
        item_id = self._open.id
        [piece] = item[kind.field]
        await self._text_event(f"{kind.text_event}.done", text=piece["text"], logprobs=piece.get("logprobs") or [])
        await self._text_event(f"{kind.piece_event}.done", part=piece)
        self._open = None
        await self._item_done(item | {"id": item_id})

    async def _whole_item(self, item: Json) -> None:
        where = {"output_index": len(self._done)}
        is_call = item.get("type") == "function_call"
        await self._event("output_item.added", **where, item=item | {"arguments": ""} if is_call else item)
        if is_call:
            about = where | {"item_id": item.get("id")}
            await self._event("function_call_arguments.delta", **about, delta=item["arguments"])
            await self._event("function_call_arguments.done", **about, name=item["name"], arguments=item["arguments"])
        await self._item_done(item)

    async def _item_done(self, item: Json) -> None:
        await self._event("output_item.done", output_index=len(self._done), item=item)
        self._done.append(item)

    async def _text_event(self, name: str, /, **fields: object) -> None:
        assert self._open
        where = {"item_id": self._open.id, "output_index": len(self._done), f"{self._open.kind.field}_index": 0}
        await self._event(name, **where, **fields)

    async def _event(self, name: str, /, **fields: object) -> None:
        event = {"type": f"response.{name}", "sequence_number": next(self._numbers), **fields}
        await self._send_event(b"event: response.%s\ndata: %s\n\n" % (name.encode(), dumps(event)))
