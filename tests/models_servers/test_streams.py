"""Events with reasoning, text and calls in one reply, read by OpenAI's own accumulators."""

import asyncio
import json

import openai
import pytest
from openai.lib.streaming.responses import ResponseStreamState
from openai.types.responses import ResponseStreamEvent
from pydantic import TypeAdapter

from models_servers.streams import ResponsesStream
from ng_core.protocol.apis import as_responses
from ng_core.protocol.apis.bodies import chat_choice, completion


@pytest.mark.parametrize(
    "progress", [[], [("H", "")], [("H", ""), ("Hm.", ""), ("Hm.", "Su")], [("Hm.", "Sure."), ("Hm.", "Sure.")]]
)
def test_every_item_is_sent_once_whatever_had_been_streamed(progress):
    events = []

    async def send_event(data):
        if data != b"data: [DONE]\n\n":
            events.append(TypeAdapter(ResponseStreamEvent).validate_python(json.loads(data.partition(b"data: ")[2])))

    async def stream():
        stream = ResponsesStream(send_event, {"model": "m"}, "r")
        for reasoning, text in progress:
            await stream.advance(0, "reasoning", reasoning)
            await stream.advance(0, "text", text)
        choice = chat_choice(0, "Sure.", [("f", "{}")], cut=False)
        choice["message"]["reasoning_content"] = "Hm."
        await stream.finish(as_responses.reply(completion("r", "m", [choice], 1, 1), {"model": "m"}))

    asyncio.run(stream())
    state = ResponseStreamState(input_tools=openai.omit, text_format=openai.omit)
    assert all(state.handle_event(event) for event in events)
    kinds = ("reasoning_summary_text", "output_text", "function_call_arguments")
    deltas = ["".join(e.delta for e in events if e.type == f"response.{kind}.delta") for kind in kinds]
    assert deltas == ["Hm.", "Sure.", "{}"]
    added = [event.item.id for event in events if event.type == "response.output_item.added"]
    assert added == [item.id for item in events[-1].response.output]
    assert [event.sequence_number for event in events] == list(range(len(events)))
