"""Which family a chat template belongs to: the one that reads back what it writes for a probe conversation."""

import json
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from models_servers.tokens.families.family import Family, ParsedReply
from models_servers.tokens.families.known import FAMILIES
from models_servers.tokens.families.response_template import ResponseTemplate
from models_servers.tokens.messages import Habits, with_arguments_as_text, with_text_as_parts, with_tools_in_system
from ng_core.jsontext import Json

# It is given messages, tools, and whether to add the generation prompt.
Render = Callable[[list[Json], list[Json], bool], str]

_QUESTION = "ProbeQuestion"
_THOUGHT = "ProbeThought"
_ANSWER = "ProbeAnswer"
_RESULT = "ProbeResult"
_RULE = "ProbeRule"
_PROPERTIES = {"city": {"type": "string", "description": "A city"}, "days": {"type": "integer", "description": "Days"}}
_PARAMETERS = {"type": "object", "properties": _PROPERTIES, "required": ["city"]}
_FUNCTION = {"name": "probe_tool", "description": "A probe", "parameters": _PARAMETERS}
_TOOLS = [{"type": "function", "function": _FUNCTION}]
_ARGUMENTS = ({"city": "ProbeTartu", "days": 2}, {"city": "ProbeLima"})
_ASKING = {"role": "user", "content": _QUESTION}
_ANSWERING = {"role": "assistant", "content": _ANSWER}


@dataclass(frozen=True)
class ChatFormat:
    family: Family
    habits: Habits
    knows_calls: bool
    # False if the model may think in a syntax that the family can't tell from the answer.
    knows_reasoning: bool
    # What gives away a thought in such a syntax. Empty if nothing does, so that any reply may hold one.
    signs_of_reasoning: tuple[str, ...]
    takes_one_call: bool
    # What the template writes after any reply, whether or not a message follows.
    closing: str


class Probe:
    def __init__(self, render: Render, end_tokens: Iterable[str]) -> None:
        self._render_or_raise = render
        self._end_tokens = tuple(end_tokens)
        # A template for images may read a message only as a list of parts.
        self._text_as_parts = False
        self._tools_in_system = False
        if _QUESTION not in self._render([_ASKING], []):
            self._text_as_parts = _QUESTION in self._render(with_text_as_parts([_ASKING]), [])
        if "probe_tool" not in self._render([_ASKING], _TOOLS):
            self._tools_in_system = json.dumps(_FUNCTION) in self._render(with_tools_in_system([_ASKING], _TOOLS), [])
        self._shows_tools = "probe_tool" in self._render([_ASKING], _TOOLS)
        self._tools = _TOOLS if self._shows_tools else []
        self._prompt = self._render([_ASKING], self._tools)
        self._writes_calls = "ProbeTartu" in self._written(Family(), _calling(1))

    def recognise(self, named: Family | None, own: ResponseTemplate | None) -> ChatFormat:
        """A `named` family is taken at the user's word. `own` is the tokenizer's, and is tried after ours.

        Ours come first because they stream, and read a marker inside a string as part of that string.
        """
        candidates = [named] if named else self._candidates(own)
        callers = candidates if named else self._callers(candidates, own)
        # A family that reads only the reasoning still serves requests without tools.
        readers = callers or candidates
        family = next(filter(self._reads_reasoning, readers), readers[0])
        # Without a word on tools from the template, calls are shown as the model is asked to write them.
        writes_calls = self._writes_calls and (self._shows_tools or self._reads_calls(family))
        knows_reasoning = self._reads_reasoning(family) or self._prompt_closes_reasoning()
        return ChatFormat(
            family,
            self._habits(family, writes_calls),
            knows_calls=bool(callers),
            knows_reasoning=knows_reasoning,
            signs_of_reasoning=() if knows_reasoning else self._signs_of_reasoning(),
            takes_one_call=writes_calls and "ProbeLima" not in self._written(family, _calling(2)),
            closing=self._closing(),
        )

    def _candidates(self, own: ResponseTemplate | None) -> list[Family]:
        ours = [Family(), *FAMILIES.values()]
        if not own:
            return ours

        def agrees(family: Family) -> bool:
            """The tokenizer may know of reasoning that the chat template never writes."""
            replies = (f"{opener}\n{_THOUGHT}\n{closer}{_ANSWER}" for opener, closer in family.reasoning_markers)
            return any(_THOUGHT in own.parse(reply, self._prompt, []).reasoning for reply in replies)

        return [*(filter(agrees, ours) if own.has_reasoning else ours), own]

    def _callers(self, candidates: list[Family], own: Family | None) -> list[Family]:
        if self._writes_calls:
            return [family for family in candidates if self._reads_calls(family)]
        if self._shows_tools:
            return [family for family in candidates if family is own or family.is_asked_for(self._prompt)]
        return [family for family in candidates if family is FAMILIES["hermes"]]

    def _reads_calls(self, family: Family) -> bool:
        calls = self._read_back(family, _calling(1)).calls
        try:
            found = [(call.name, json.loads(call.arguments)) for call in calls]
        except ValueError:
            return False
        return found == [("probe_tool", _ARGUMENTS[0])]

    def _reads_reasoning(self, family: Family) -> bool:
        # Some templates keep a thought only beside a call.
        for message in map(_thinking, [_ANSWERING, _calling(1)] if self._reads_calls(family) else [_ANSWERING]):
            if _THOUGHT in self._written(family, message):
                parsed = self._read_back(family, message)
                return (
                    _THOUGHT in parsed.reasoning and _THOUGHT not in parsed.text and message["content"] in parsed.text
                )
        # Others drop it, but their prompt opens one, and so goes beyond what stands before an answer.
        before_answer = self._before_answer()
        has_header = before_answer.rpartition(_QUESTION)[2].strip()
        if not (has_header and self._prompt.startswith(before_answer)):
            return True
        opened = self._prompt.removeprefix(before_answer)
        for marker in (marker for pair in family.reasoning_markers for marker in pair):
            opened = opened.replace(marker, "")
        return not opened.strip() or _THOUGHT in family.parse(_THOUGHT, self._prompt, []).reasoning

    def _prompt_closes_reasoning(self) -> bool:
        """As with `enable_thinking: false`. The model then writes no reasoning, whatever its syntax."""
        _, closer = self._around_a_thought()
        return bool(closer) and self._prompt.rstrip().endswith(closer)

    def _signs_of_reasoning(self) -> tuple[str, ...]:
        """There are some only if the prompt leaves the model free to answer at once."""
        if self._before_answer().rstrip() != self._prompt.rstrip():
            return ()
        return tuple(filter(None, self._around_a_thought()))

    def _around_a_thought(self) -> tuple[str, str]:
        before, _, after = self._written(Family(), _thinking(_ANSWERING)).partition(_THOUGHT)
        opener = before.removeprefix(self._prompt.rstrip()) if after else ""
        return opener.strip(), after.partition(_ANSWER)[0].strip()

    def _before_answer(self) -> str:
        return self._written(Family(), _ANSWERING).partition(_ANSWER)[0]

    def _habits(self, family: Family, writes_calls: bool) -> Habits:
        def keeps(*messages: Json) -> bool:
            """Whether the template neither refuses nor drops any of them."""
            numbered = [message | {"content": f"{_RULE}{at}"} for at, message in enumerate(messages)]
            text = self._render(numbered, self._tools)
            return all(message["content"] in text for message in numbered)

        system = {"role": "system"}
        result = {"role": "tool", "tool_call_id": "probecal0", "content": _RESULT}
        # The fallback's results come from the user, because its models know no other role for them.
        knows_results = self._shows_tools or family is not FAMILIES["hermes"]
        bare_tool = {"type": "function", "function": {"name": "probe_tool"}}
        return Habits(
            shows_tools=self._shows_tools,
            tools_in_system=self._tools_in_system,
            writes_calls=writes_calls,
            writes_results=writes_calls
            or (knows_results and _RESULT in self._render([_ASKING, _ANSWERING, result], self._tools)),
            arguments_as_text=not self._render([_ASKING, _calling(1)], self._tools, prompting=False),
            text_as_parts=self._text_as_parts,
            takes_bare_tools=bool(self._render([_ASKING], [bare_tool])),
            takes_system=keeps(system, _ASKING),
            takes_two_systems=keeps(system, system, _ASKING),
            takes_late_system=keeps(_ASKING, _ANSWERING, system, _ASKING),
            takes_repeated_role=keeps(_ASKING, _ASKING),
        )

    def _closing(self) -> str:
        last = self._render([_ASKING, _ANSWERING], self._tools, prompting=False)
        followed = self._render([_ASKING, _ANSWERING, _ASKING], self._tools)
        return common_start(last.partition(_ANSWER)[2], followed.partition(_ANSWER)[2]).strip()

    def _read_back(self, family: Family, message: Json) -> ParsedReply:
        """What the family makes of a message, had the model sampled it as the template writes it."""
        written = self._written(family, message)
        prompt = common_start(self._prompt, written)
        if _QUESTION not in prompt:
            # The template's preamble depends on the conversation.
            asked = self._prompt[self._prompt.rfind(_QUESTION) :]
            start = written.rfind(_QUESTION)
            prompt = written[:start] + common_start(asked, written[start:])
        if not prompt.endswith(self._prompt.rpartition(_QUESTION)[2]):
            prompt = without_unfinished_marker(prompt)
        reply = written.removeprefix(prompt)
        ends = [(reply.find(end), end) for end in (*self._end_tokens, *family.end_tokens) if end and end in reply]
        length, end_token = min(ends, default=(len(reply), ""))
        return family.parse(reply[:length], prompt, _TOOLS, end_token)

    def _written(self, family: Family, message: Json) -> str:
        messages = family.prepare([_ASKING, message])
        text = self._render(messages, self._tools, prompting=False)
        # DeepSeek's templates join the arguments to other text, and raise on an object.
        return text or self._render(with_arguments_as_text(messages), self._tools, prompting=False)

    def _render(self, messages: list[Json], tools: list[Json], *, prompting: bool = True) -> str:
        if tools and self._tools_in_system:
            messages = with_tools_in_system(messages, tools)
        try:
            return self._render_or_raise(
                with_text_as_parts(messages) if self._text_as_parts else messages, tools, prompting
            )
        except Exception:  # Templates raise what they like.
            return ""


def _calling(count: int) -> Json:
    functions = [{"name": "probe_tool", "arguments": arguments} for arguments in _ARGUMENTS[:count]]
    calls = [{"id": f"probecal{at}", "type": "function", "function": one} for at, one in enumerate(functions)]
    return {"role": "assistant", "content": "", "tool_calls": calls}


def _thinking(message: Json) -> Json:
    return message | dict.fromkeys(("reasoning_content", "reasoning", "thinking"), _THOUGHT)


def common_start(one: str, other: str) -> str:
    length = next((at for at, pair in enumerate(zip(one, other, strict=False)) if pair[0] != pair[1]), len(other))
    return one[:length]


def without_unfinished_marker(text: str) -> str:
    """Two texts may part inside of one, since `<think>` and `<tool_call>` begin alike."""
    return re.sub(r"<[^<>]*\Z|\[[^\[\]]*\Z", "", text)
