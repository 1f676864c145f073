"""A request's prompt as token ids. Where it repeats a reply of ours, it holds the very ids that were sampled."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from models_servers.tokens.config import TokenConfig
from models_servers.tokens.infill import filled, template_for
from models_servers.tokens.messages import digests
from models_servers.tokens.parameters import ChatParameters
from models_servers.tokens.pictures import GivenPicture
from models_servers.tokens.replies import choice_of
from models_servers.tokens.template import ChatTemplate
from models_servers.tokens.traces import OpenTrace, TracedPrompt
from ng_core.jsontext import Json, dumps
from ng_core.protocol.error_types import ErrorType
from ng_core.protocol.errors import MeshError, bad_request
from ng_core.protocol.prompt import Prompt

if TYPE_CHECKING:
    from ng_core.modeling.language_model import Description


# Longer than any token, so a text can be refused by its length before it is tokenized.
_MAX_TOKEN_CHARACTERS = 128


@dataclass(frozen=True)
class _EarlierReply:
    """A reply of ours among a request's messages."""

    message_index: int
    through_it: Prompt
    sampled_ids: list[int]


class _Conversation(NamedTuple):
    """Each picture is a mark in its message's text."""

    messages: list[Json]
    tools: list[Json]
    pictures: list[GivenPicture]

    def before(self, message_index: int) -> "_Conversation":
        pictures = [picture for picture in self.pictures if picture.message_index < message_index]
        return _Conversation(self.messages[:message_index], self.tools, pictures)


class PromptBuilder:
    """It makes prompts, and refuses those that the model can't take. It keeps no state, so any thread may call it."""

    def __init__(self, template: ChatTemplate, model: "Description", config: TokenConfig, window: int) -> None:
        self.template = template
        self._window = window
        self._vocabulary_size = model.vocabulary_size
        self._infill_template = config.fim_template or template_for(model.tokenizer.get_added_vocab())
        self._reads_token_fields = config.return_token_id_information

    def for_chat(self, params: ChatParameters, trace: OpenTrace | None) -> TracedPrompt:
        """Extend the latest earlier exchange that these messages repeat, else start a new sequence."""
        conversation = self._conversation_of(params)
        messages = conversation.messages
        if not trace:
            earlier = self._earlier_in_token_fields(conversation, params) if self._reads_token_fields else None
            prompt, _ = self._extend(conversation, earlier)
            return TracedPrompt(prompt.ids, pictures=prompt.pictures)
        chain = digests(messages, dumps(params.tools))
        parent = None
        earlier = None
        for index in reversed(range(len(messages))):
            parent = trace.find(chain[index], messages[index])
            if parent is not None:
                earlier = _EarlierReply(index, trace.prompt_through(parent), trace.exchanges[parent].sampled_ids)
                break
        prompt, inherited = self._extend(conversation, earlier)
        return TracedPrompt(prompt.ids, parent if inherited else None, inherited, chain[-1], pictures=prompt.pictures)

    def for_completion(self, prompt: str | list[int], suffix: str, pictures: list[Json]) -> TracedPrompt:
        given = self._around_a_gap(prompt, suffix) if suffix else prompt
        if not isinstance(given, str):
            return self._with_pictures(given, pictures) if pictures else TracedPrompt(given)
        self._refuse_overlong(given)
        return TracedPrompt(self.template.encode(given, plain_prompt=True))

    def room_after(self, prompt: TracedPrompt, trace: OpenTrace | None) -> int:
        """Refuse a prompt that can't be sampled from, or return how many tokens its reply may have."""
        size = len(prompt.ids)
        window = self._window
        if size >= window:
            raise self._overflow(f"{size} tokens")
        if trace:
            window = min(window, trace.limits.max_sequence_tokens or window)
            longest = window - 1
            is_first_prompt = not trace.exchanges
            if is_first_prompt and trace.limits.max_prompt_tokens:
                longest = min(longest, trace.limits.max_prompt_tokens)
            if size > longest:
                message = f"the prompt has {size} tokens, and this rollout's limits allow {longest}"
                raise MeshError(ErrorType.CONTEXT_LENGTH_EXCEEDED, message)
        self._refuse_unknown_ids(prompt.ids[prompt.inherited :] or prompt.ids)
        return window - size

    def _with_pictures(self, ids: list[int], pictures: list[Json]) -> TracedPrompt:
        if not self.template.pictures:
            raise bad_request("this model takes text only, and the prompt has pictures")
        if len(ids) >= self._window:
            raise self._overflow(f"{len(ids)} tokens")
        return TracedPrompt(ids, pictures=self.template.pictures.verify(ids, pictures))

    def _conversation_of(self, params: ChatParameters) -> _Conversation:
        if not self.template.pictures:
            return _Conversation(params.messages, params.tools, [])
        messages, pictures = self.template.pictures.mark(params.messages, self._window)
        return _Conversation(messages, params.tools, pictures)

    def _extend(self, conversation: _Conversation, earlier: _EarlierReply | None) -> tuple[Prompt, int]:
        """Return a prompt, and how many of its ids are the earlier ones."""
        messages, tools, pictures = conversation
        whole = self.template.render(messages, tools)
        self._refuse_overlong(whole)
        if earlier:
            added = self.template.continuation(whole, messages, tools, earlier.message_index, earlier.sampled_ids)
            later = [picture for picture in pictures if picture.message_index > earlier.message_index]
            if added is not None and (prompt := self._joined(earlier.through_it, added, later)) is not None:
                return prompt, len(earlier.through_it)
        if (prompt := self._joined(Prompt([]), self.template.encode(whole), pictures)) is None:
            raise bad_request("the model's chat template drops or repeats a picture of these messages")
        return prompt, 0

    def _joined(self, start: Prompt, ids: list[int], pictures: list[GivenPicture]) -> Prompt | None:
        """Return None unless the ids hold just these pictures."""
        if not self.template.pictures:
            return start.followed_by(ids)
        placed = self.template.pictures.place(ids, pictures, len(start))
        return None if placed is None else Prompt(start.ids + ids, pictures=[*start.pictures, *placed])

    def _earlier_in_token_fields(self, conversation: _Conversation, params: ChatParameters) -> _EarlierReply | None:
        """NeMo Gym's agents open no trace, but send our token fields back. They count unless anything was edited."""
        earlier = None
        for index, message in enumerate(conversation.messages[1:], start=1):
            sampled_ids = message.get("generation_token_ids")
            if not sampled_ids:
                continue
            prompt_ids = message["prompt_token_ids"]
            self._refuse_unknown_ids(prompt_ids + sampled_ids)
            if not self._is_unedited(message, prompt_ids, sampled_ids, params):
                continue
            expected, _ = self._extend(conversation.before(index), earlier)
            if prompt_ids == expected.ids:
                earlier = _EarlierReply(index, expected.followed_by(sampled_ids), sampled_ids)
        return earlier

    def _is_unedited(
        self, message: Json, prompt_ids: list[int], sampled_ids: list[int], params: ChatParameters
    ) -> bool:
        """Tell whether the message is what these ids say, in full or up to a stop string."""
        last_id = sampled_ids[-1]
        text = self.template.decode(sampled_ids[:-1] if last_id in self.template.end_tokens else sampled_ids)
        originals = []
        for form in (text, *(text.partition(stop)[0] for stop in params.stop)):
            parsed = self.template.parse(form, prompt_ids, params.tools, last_id)
            originals.append(digests([choice_of(0, parsed, cut=False)["message"]], b""))
        return digests([message], b"") in originals

    def _around_a_gap(self, prefix: str | list[int], suffix: str) -> str:
        if not self._infill_template:
            raise bad_request("'suffix' needs a model with fill-in-the-middle tokens, or the server's fim_template")
        if not isinstance(prefix, str):
            raise bad_request("with a 'suffix', the prompt must be text")
        return filled(self._infill_template, prefix, suffix)

    def _refuse_overlong(self, text: str) -> None:
        if len(text) > self._window * _MAX_TOKEN_CHARACTERS:
            raise self._overflow(f"{len(text)} characters")

    def _refuse_unknown_ids(self, ids: list[int]) -> None:
        # One such id would kill SGLang.
        if not ids or not all(type(id) is int and 0 <= id < self._vocabulary_size for id in ids):
            raise bad_request(f"a prompt needs at least one token, with ids from 0 to {self._vocabulary_size - 1}")

    def _overflow(self, size: str) -> MeshError:
        message = f"the prompt has {size}, and the model's maximum context length is {self._window} tokens"
        return MeshError(ErrorType.CONTEXT_LENGTH_EXCEEDED, message)
