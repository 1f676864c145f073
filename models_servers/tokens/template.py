"""Messages to token ids through a model's chat template, without ever re-tokenizing what it sampled."""

import contextlib
import logging
import re
import secrets
from collections.abc import Iterator
from functools import partial
from typing import Any

from models_servers.tokens.families.family import Family, ParsedReply
from models_servers.tokens.families.probe import Probe
from models_servers.tokens.families.response_template import ResponseTemplate
from models_servers.tokens.messages import fit_messages, fit_tools
from models_servers.tokens.pictures import PictureMarks
from ng_core.jsontext import Json
from ng_core.protocol.errors import bad_request
from ng_core.protocol.responses import text_of

logger = logging.getLogger(__name__)
_SURROGATE = re.compile("[\ud800-\udfff]")
# Enough to hold all that a template writes of the reply itself.
_PROMPT_TAIL_TOKENS = 64
_TEXT_ONLY = "this model takes text only; pictures need a hosted model, SmolVLM, Qwen2.5-VL, Qwen3-VL or Gemma 3"
_UNKNOWN_REASONING = (
    "this model's way of writing its reasoning is not known, so that can't be told from its answer; "
    "set its tool_format to a family of your own, or turn thinking off in chat_template_kwargs"
)


class ChatTemplate:
    def __init__(
        self,
        tokenizer: Any,
        end_tokens: frozenset[int],
        options: Json,
        family: Family | None,
        pictures: PictureMarks | None = None,
    ) -> None:
        self.tokenizer = tokenizer
        # None for a model that takes only text.
        self.pictures = pictures
        self._options = options
        self._mark = f"mark{secrets.token_hex(12)}"
        self._warned = False
        own = ResponseTemplate(tokenizer) if getattr(tokenizer, "response_template", None) else None
        probe = Probe(self._apply, (self.decode([id]) for id in end_tokens))
        self.format = probe.recognise(family, own)
        self.family = self.format.family
        self.end_tokens = end_tokens | self._end_tokens_of_format()
        self._end_texts = {id: self.decode([id]) for id in self.end_tokens}
        closers = {*self._end_texts.values(), *self.family.end_tokens, *self.family.inner_end_tokens} - {""}
        # The longest first, and never an empty pattern.
        self._closer = re.compile("|".join(map(re.escape, sorted(closers, key=len, reverse=True))) or "(?!)")

    @property
    def end_texts(self) -> list[str]:
        return [text for text in self._end_texts.values() if text]

    def encode(self, text: str, *, plain_prompt: bool = False) -> list[int]:
        if self.pictures and self.pictures.seam in text:
            return [id for piece in text.split(self.pictures.seam) for id in self.encode(piece)]
        # A tokenizer takes only valid Unicode. A chat template writes its own special tokens.
        return list(
            self.tokenizer.encode(_SURROGATE.sub("\ufffd", text), add_special_tokens=plain_prompt, verbose=False)
        )

    def decode(self, ids: list[int]) -> str:
        return str(self.tokenizer.decode(ids, clean_up_tokenization_spaces=False))

    def render(self, messages: list[Json], tools: list[Json], *, prompting: bool = True) -> str:
        self._refuse_unreadable(messages, tools)
        for message in messages:
            if isinstance(message.get("content"), list) and any(p.get("type") != "text" for p in message["content"]):
                raise bad_request("this model takes text and pictures only" if self.pictures else _TEXT_ONLY)
        if tools and not (self.format.habits.shows_tools or self._warned):
            self._warned = True
            logger.warning("this model's chat template ignores tools, so they are described in the system prompt")
        habits = self.format.habits
        try:
            fitted = fit_messages(messages, tools, self.family, habits)
            if self.pictures:
                render = partial(self._apply, add_generation_prompt=prompting)
                return self.pictures.render(render, fitted, fit_tools(tools, habits))
            return self._apply(fitted, fit_tools(tools, habits), prompting)
        except Exception as error:  # Templates raise what they like.
            raise bad_request(f"the model's chat template refused the messages: {error}") from None

    def continuation(
        self, whole: str, messages: list[Json], tools: list[Json], reply_index: int, sampled: list[int]
    ) -> list[int] | None:
        """Return the ids that lead from `sampled`, which is `messages[reply_index]`, to the end of the `whole` text.

        None if the template does not let us tell, and the prompt must be made afresh.
        """
        for after in self._texts_after(messages, tools, reply_index):
            closer = self._closer.match(after.lstrip())
            rest = after.lstrip()[closer.end() :] if closer else after
            if not (after and whole.endswith(rest)):
                continue
            # Some templates write a tool's result from the turn that called it, which the marked copy may lack.
            if any(text in whole and text not in after for text in _texts(messages[reply_index + 1 :])):
                continue
            last = self._end_texts.get(sampled[-1])
            if (
                closer
                and last
                and (last == closer[0] or whole.endswith(last + rest) or self._is_only_a_closer(closer[0]))
            ):
                # With the end token in front, a tokenizer does not take `rest` for the start of a text.
                return self.encode(last + rest)[1:]
            # A stop string or a length cut may have left white space of the end-of-turn text already sampled.
            ending = after[: len(after) - len(after.lstrip())]
            tail = self.decode(sampled[-len(ending) :]) if ending else ""
            already_sampled = max(n for n in range(len(ending) + 1) if tail.endswith(ending[:n]))
            return self.encode(after[already_sampled:])
        return None

    def prompt_tail(self, prompt: list[int]) -> str:
        return self.decode(prompt[-_PROMPT_TAIL_TOKENS:])

    def parse(self, text: str, prompt: list[int], tools: list[Json], last_id: int | None = None) -> ParsedReply:
        """`last_id` is the last one that was sampled. If it is an end token, `text` is without it."""
        if any(sign in text for sign in self.format.signs_of_reasoning):
            raise bad_request(_UNKNOWN_REASONING)
        end_token = "" if last_id is None else self._end_texts.get(last_id, "")
        return self.family.parse(text, self.prompt_tail(prompt), tools, end_token)

    def _refuse_unreadable(self, messages: list[Json], tools: list[Json]) -> None:
        if not self.tokenizer.chat_template:
            raise bad_request("this model has no chat template, so it serves /v1/completions only; set chat_template")
        if tools and not self.format.knows_calls:
            raise bad_request("this model's way of writing tool calls is not known; set its tool_format")
        if not self.format.knows_reasoning:
            has_thought = any(message.get("reasoning_content") or message.get("reasoning") for message in messages)
            if has_thought or not self.format.signs_of_reasoning:
                raise bad_request(_UNKNOWN_REASONING)

    def _end_tokens_of_format(self) -> set[int]:
        """A base model's generation config does not know how a chat turn ends."""
        control_tokens: dict[str, int] = self.tokenizer.get_added_vocab()
        texts = set(self.family.end_tokens)
        texts |= {text for text in control_tokens if text.strip() and self.format.closing.startswith(text)}
        return {control_tokens[text] for text in texts - set(self.family.inner_end_tokens) if text in control_tokens}

    def _is_only_a_closer(self, token: str) -> bool:
        """Whether any other end token that the model chose can stand in for it."""
        if token in self.family.opening_tokens:
            return False
        return self.format.closing.startswith(token) or token in self.family.end_tokens + self.family.inner_end_tokens

    def _texts_after(self, messages: list[Json], tools: list[Json], reply_index: int) -> Iterator[str]:
        """What may follow the reply, from copies of the conversation in which it is marked. The cheapest come first."""
        later = messages[reply_index + 1 :]
        answer = {"role": "assistant", "content": self._mark}
        # Earlier turns are costly to render again, and are left out if the text ends alike without them.
        first = next((at for at in range(reply_index) if messages[at]["role"] == "assistant"), reply_index)
        if first < reply_index:
            after = self._after_mark([*messages[:first], answer, *later], tools)
            if self._closer.match(after.lstrip()):
                yield after
        yield self._after_mark([*messages[:reply_index], answer, *later], tools)
        # A template may refuse or drop results without their calls.
        if calls := messages[reply_index].get("tool_calls"):
            marked = [call | {"function": call["function"] | {"arguments": {"mark": self._mark}}} for call in calls]
            after = self._after_mark(
                [*messages[:reply_index], {"role": "assistant", "tool_calls": marked}, *later], tools
            )
            if closer := self._closer.search(after):
                yield after[closer.start() :]

    def _after_mark(self, messages: list[Json], tools: list[Json]) -> str:
        with contextlib.suppress(Exception):
            _, found, after = self.render(messages, tools).rpartition(self._mark)
            return after if found else ""
        return ""

    def _apply(self, messages: list[Json], tools: list[Json], add_generation_prompt: bool) -> str:
        options = {"tools": tools or None, "add_generation_prompt": add_generation_prompt, "tokenize": False}
        return str(self.tokenizer.apply_chat_template(messages, **self._options | options))


def _texts(messages: list[Json]) -> list[str]:
    return [text_of(message.get("content")).strip() for message in messages]
