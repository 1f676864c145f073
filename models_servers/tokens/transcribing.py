"""A finished chat as the tokens that a rollout would have, had the model sampled its replies. No I/O."""

import json
import re
from collections.abc import Iterator

from models_servers.tokens.families.family import ParsedReply, ToolCall
from models_servers.tokens.families.probe import common_start, without_unfinished_marker
from models_servers.tokens.pictures import GivenPicture
from models_servers.tokens.template import ChatTemplate
from ng_core.jsontext import Json
from ng_core.protocol.episode import Exchange, Tokens, Trace, claim
from ng_core.protocol.error_types import ErrorType
from ng_core.protocol.errors import MeshError, bad_request
from ng_core.protocol.picture_parts import has_pictures
from ng_core.protocol.prompt import PlacedPicture
from ng_core.protocol.responses import text_of
from ng_core.protocol.transcripts import Transcript

# Longer than any token.
_MAX_TOKEN_CHARACTERS = 128
# Enough of a prompt's end to find it again, and to tokenize what follows as its continuation.
_TAIL_CHARACTERS = 200


def transcribe(chat: Transcript, template: ChatTemplate, window: int) -> Tokens:
    """Each reply follows the prompt that a rollout would give it, and the model's family must read it back as given."""
    limit = min(window, chat.max_sequence_tokens or window)
    pictures: list[GivenPicture] = []
    if template.pictures:
        if any(message["role"] == "assistant" and has_pictures(message.get("content")) for message in chat.messages):
            raise bad_request("a reply has a picture, which a model can't write")
        messages, pictures = template.pictures.mark(chat.messages, limit)
        chat = chat.model_copy(update={"messages": messages})
    exchanges: list[Exchange] = []
    length = 0
    for number, index in enumerate(chat.trained):
        if not (0 < index < len(chat.messages) and chat.messages[index]["role"] == "assistant"):
            raise bad_request(f"message {index + 1} is no reply of the assistant to an earlier message")
        earlier = chat.messages[:index]
        prompt = template.render(earlier, chat.tools)
        if len(prompt) + len(json.dumps(chat.messages[index], ensure_ascii=False)) > limit * _MAX_TOKEN_CHARACTERS:
            raise _too_long(limit)
        added = None
        if exchanges:
            last_reply = chat.trained[number - 1]
            added = template.continuation(prompt, earlier, chat.tools, last_reply, exchanges[-1].sampled_ids)
        parent = None if added is None else number - 1
        if added is None:
            added = template.encode(prompt)
            length = 0
        first_new = 0 if parent is None else chat.trained[parent]
        placed = _placed([one for one in pictures if first_new <= one.message_index < index], added, length, template)
        reply = _ids_after(prompt, _Reply(chat, index, prompt, template).as_sampled(), template)
        length += len(added) + len(reply)
        if length > limit:
            raise _too_long(limit)
        exchanges.append(_exchange(parent, added, reply, placed))
    [tokens] = claim(Trace(has_tokens=True, exchanges=exchanges), [None])
    assert tokens
    return tokens


class _Reply:
    """One message of the assistant."""

    def __init__(self, chat: Transcript, index: int, prompt: str, template: ChatTemplate) -> None:
        self._messages = chat.messages[: index + 1]
        self._tools = chat.tools
        self._prompt = prompt
        self._template = template
        self._end = re.compile("|".join(map(re.escape, template.end_texts)) or "(?!)")

    def as_sampled(self) -> str:
        """Return its text, through the token that ends it."""
        meant = self._meant()
        written, end_token = self._as_written()
        tail = self._prompt[-_TAIL_CHARACTERS:]
        for text in self._spellings(written, meant.reasoning):
            if _essence(self._template.family.parse(text, tail, self._tools, end_token)) == _essence(meant):
                return text + end_token
        causes = (
            "it may hold an end token, a call to a tool that the row does not declare, "
            "or reasoning or calls that this model's template has no place for"
        )
        raise bad_request(f"message {len(self._messages)} would not be read back as it is given; {causes}")

    def _meant(self) -> ParsedReply:
        """Many datasets have reasoning and calls in the text, as their model wrote them."""
        message = self._messages[-1]
        text = text_of(message.get("content"))
        family = self._template.family
        markers = [family.call_start, *(opener for opener, _ in family.reasoning_markers)]
        has_markers = any(marker and marker in text for marker in markers)
        inline = family.parse(text, "", self._tools) if has_markers else ParsedReply("", text)
        calls = [ToolCall.of(**call["function"]) for call in message.get("tool_calls") or ()]
        return ParsedReply(message.get("reasoning_content") or inline.reasoning, inline.text, inline.calls + calls)

    def _as_written(self) -> tuple[str, str]:
        """Return what the template writes for it as the last message, and the token that ends that."""
        whole = self._template.render(self._messages, self._tools, prompting=False)
        text = _after(self._prompt, whole, self._messages[:-1])
        if end := self._end.search(text):
            return text[: end.start()], end[0]
        # Some formats end a reply by opening the message that follows it.
        calls = self._messages[-1].get("tool_calls") or ()
        results = [{"role": "tool", "tool_call_id": call["id"], "content": "."} for call in calls]
        followed = self._template.render(
            [*self._messages, *(results or [{"role": "user", "content": "."}])], self._tools
        )
        if end := self._end.search(_after(self._prompt, followed, self._messages[:-1])):
            return text, end[0]
        raise bad_request("the model's chat template ends a reply with none of the model's end tokens")

    def _spellings(self, written: str, reasoning: str) -> Iterator[str]:
        """Templates for inference often drop the reasoning, even where their prompt opens it."""
        yield written
        for opener, closer in self._template.family.reasoning_markers:
            if self._prompt.rstrip().endswith(opener):
                yield f"{reasoning}\n{closer}\n\n{written}"
            elif reasoning and not self._prompt.rstrip().endswith(closer):
                yield f"{opener}\n{reasoning}\n{closer}\n\n{written}"


def _after(prompt: str, whole: str, earlier: list[Json]) -> str:
    """Return what stands in the whole conversation where the model would go on from the prompt."""
    if whole.startswith(prompt):
        return whole.removeprefix(prompt)
    # A preamble or an earlier turn may be written otherwise once a reply follows, so both are cut to the last message.
    last = text_of(earlier[-1].get("content")).strip()
    if last and last in prompt:
        start = _place_of(last, prompt.count(last), whole)
        prompt = prompt[prompt.rfind(last) :]
        whole = whole[start:]
    shared = common_start(prompt, whole)
    if shared != prompt:
        shared = without_unfinished_marker(shared)
    return whole.removeprefix(shared)


def _place_of(part: str, occurrence: int, text: str) -> int:
    places = [match.start() for match in re.finditer(re.escape(part), text)]
    return places[:occurrence][-1] if places else 0


def _essence(reply: ParsedReply) -> object:
    return reply.reasoning.strip(), reply.text.strip(), [(call.name, _parsed(call.arguments)) for call in reply.calls]


def _parsed(arguments: str) -> object:
    try:
        return json.loads(arguments)
    except ValueError:
        return arguments


def _ids_after(prompt: str, reply: str, template: ChatTemplate) -> list[int]:
    """Some tokenizers put a space before the start of a text, which a reply is not."""
    tail = prompt[-_TAIL_CHARACTERS:]
    before = template.encode(tail)
    together = template.encode(tail + reply)
    return together[len(before) :] if together[: len(before)] == before else template.encode(reply)


def _placed(pictures: list[GivenPicture], ids: list[int], offset: int, template: ChatTemplate) -> list[PlacedPicture]:
    placed = template.pictures.place(ids, pictures, offset) if template.pictures else []
    if placed is None:
        raise bad_request("the model's chat template drops or repeats a picture of these messages")
    return placed


def _exchange(parent: int | None, added: list[int], reply: list[int], pictures: list[PlacedPicture]) -> Exchange:
    return Exchange(
        response_id="",
        choice=0,
        parent=parent,
        added_ids=added,
        pictures=pictures,
        sampled_ids=reply,
        logprobs=[0] * len(reply),
        versions=[-1] * len(reply),
        temperature=1,
        top_p=1,
        top_k=None,
    )


def _too_long(limit: int) -> MeshError:
    return MeshError(ErrorType.CONTEXT_LENGTH_EXCEEDED, f"the chat has more than {limit} tokens")
