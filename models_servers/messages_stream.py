"""A reply as the server-sent events of Anthropic's Messages API."""

from models_servers.streams import Part, Stream
from ng_core.jsontext import Json, as_text, dumps
from ng_core.protocol.apis.from_messages import SIGNATURE, thinking_display
from ng_core.server.call import SendEvent

# A block of such a type has its text in a field of the same name.
_BLOCK_TYPES: dict[Part, str] = {"reasoning": "thinking", "text": "text"}


class MessagesStream(Stream):
    """Blocks go out one after another: each is closed before the next is opened."""

    def __init__(self, send_event: SendEvent, request: Json, response_id: str) -> None:
        super().__init__(send_event, request, response_id)
        self._display = thinking_display(request)
        self._model = request["model"]
        self._started = False
        self._blocks_done = 0
        self._open_type: str | None = None

    async def finish(self, reply: Json) -> None:
        self._id = reply["id"]
        self._model = reply["model"]
        await self._start(reply["usage"] | {"output_tokens": 0})
        for block in reply["content"][self._blocks_done :]:
            await self._finish_block(block)
        ending = {"stop_reason": reply["stop_reason"], "stop_sequence": reply["stop_sequence"]}
        await self._event("message_delta", delta=ending, usage=reply["usage"])
        await self._event("message_stop")

    async def _delta(self, choice: int, part: Part, text: str) -> None:
        if part == "reasoning" and not self._display:
            return
        # The counts are not known yet. Those of `message_delta` replace them.
        await self._start({"input_tokens": 0, "output_tokens": 0})
        kind = _BLOCK_TYPES[part]
        if self._open_type == "thinking" and kind == "text":
            await self._close_thought(SIGNATURE)
        await self._open_text(kind)
        if part == "text" or self._display != "omitted":
            await self._change(f"{kind}_delta", **{kind: text})

    async def _finish_block(self, block: Json) -> None:
        kind = block["type"]
        if kind == "thinking":
            await self._finish_text("reasoning", block["thinking"])
            await self._close_thought(block["signature"])
            return
        if kind == "text":
            await self._finish_text("text", block["text"])
        elif kind == "tool_use":
            await self._open(block | {"input": {}})
            await self._change("input_json_delta", partial_json=as_text(block["input"]))
        else:
            await self._open(block)
        await self._close()

    async def _finish_text(self, part: Part, whole: str) -> None:
        kind = _BLOCK_TYPES[part]
        sent = self._sent[0, part] if self._open_type == kind else 0
        await self._open_text(kind)
        if rest := whole[sent:]:
            await self._change(f"{kind}_delta", **{kind: rest})

    async def _start(self, usage: Json) -> None:
        if not self._started:
            self._started = True
            about = {"id": self._id, "type": "message", "role": "assistant", "model": self._model}
            empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None, "usage": usage}
            await self._event("message_start", message=about | empty)

    async def _open_text(self, kind: str) -> None:
        if self._open_type != kind:
            await self._open({"type": kind, kind: ""} | ({"signature": ""} if kind == "thinking" else {}))

    async def _open(self, block: Json) -> None:
        self._open_type = block["type"]
        await self._event("content_block_start", index=self._blocks_done, content_block=block)

    async def _change(self, kind: str, **fields: str) -> None:
        await self._event("content_block_delta", index=self._blocks_done, delta={"type": kind, **fields})

    async def _close_thought(self, signature: str) -> None:
        await self._change("signature_delta", signature=signature)
        await self._close()

    async def _close(self) -> None:
        await self._event("content_block_stop", index=self._blocks_done)
        self._open_type = None
        self._blocks_done += 1

    async def _event(self, name: str, /, **fields: object) -> None:
        await self._send_event(b"event: %s\ndata: %s\n\n" % (name.encode(), dumps({"type": name, **fields})))
