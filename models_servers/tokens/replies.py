"""A generation as a choice in a reply, and as an exchange in a trace. No I/O."""

from typing import Any

from models_servers.tokens.families.call_ids import with_label
from models_servers.tokens.families.family import ParsedReply
from models_servers.tokens.parameters import CompletionParameters, Parameters
from models_servers.tokens.sampling import Generation, completion_logprobs
from models_servers.tokens.traces import TracedPrompt
from ng_core.jsontext import Json
from ng_core.protocol.apis.bodies import TOKEN_FIELDS, chat_choice
from ng_core.protocol.episode import Exchange
from ng_core.protocol.prompt import Prompt


def choice_of(index: int, parsed: ParsedReply, cut: bool) -> Json:
    choice = chat_choice(index, parsed.text, [(call.name, call.arguments) for call in parsed.calls], cut)
    for sent, call in zip(choice["message"].get("tool_calls", ()), parsed.calls, strict=True):
        sent["id"] = with_label(sent["id"], call.label)
    return choice


def text_choice(
    index: int, prompt: Prompt, echo: str, generation: Generation, params: CompletionParameters, tokenizer: Any
) -> Json:
    logprobs = None
    if params.logprobs is not None:
        tokens = [*generation.prompt_tokens, *generation.tokens]
        logprobs = completion_logprobs(tokens, tokenizer, prompt.ids[0] if params.echo else None)
    finish = "length" if generation.cut else "stop"
    return {"index": index, "text": echo + generation.text, "finish_reason": finish, "logprobs": logprobs}


def token_fields(prompt: Prompt, generation: Generation) -> Json:
    logprobs = [token.logprob for token in generation.tokens]
    return dict(zip(TOKEN_FIELDS, (prompt.ids, generation.ids, logprobs), strict=True))


def exchange_of(
    response_id: str, prompt: TracedPrompt, params: Parameters, choice: int, generation: Generation
) -> Exchange:
    return Exchange(
        response_id=response_id,
        choice=choice,
        parent=prompt.parent,
        added_ids=prompt.ids[prompt.inherited :],
        pictures=[picture for picture in prompt.pictures if picture.start >= prompt.inherited],
        sampled_ids=generation.ids,
        logprobs=[token.logprob for token in generation.tokens],
        versions=[token.version for token in generation.tokens],
        temperature=params.temperature,
        top_p=params.top_p,
        top_k=params.top_k if params.top_k > 0 else None,
        seed=params.seed,
        grammar=generation.grammar,
        kept=generation.kept,
    )
