"""The grammar of a whole reply: any reasoning, then what the request demands, and an end token."""

import asyncio
import functools
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

from models_servers.tokens.grammars.lark import Lark
from models_servers.tokens.grammars.schemas import Function, closed, refuse_unwritable
from models_servers.tokens.parameters import ChatParameters
from models_servers.tokens.template import ChatTemplate
from ng_core.modeling.grammar import Grammar, GrammarCompiler, GrammarError
from ng_core.protocol.apis.bodies import refusing_malformed
from ng_core.protocol.errors import bad_request

if TYPE_CHECKING:
    from ng_core.modeling.language_model import Description

_MAX_CHARACTERS = 2**20
_THREADS = 2


class ReplyGrammars:
    def __init__(self, model: "Description") -> None:
        self._model = model
        # Its own, so that requests without a grammar never wait behind one that is slow to compile.
        self._threads = ThreadPoolExecutor(_THREADS, "grammars")
        self._compiler: GrammarCompiler | None = None
        self._making_compiler = threading.Lock()

    async def of(self, params: ChatParameters, template: ChatTemplate, prompt_tail: str) -> Grammar | None:
        """None if the request leaves the reply free."""
        if not params.needs_grammar:
            return None
        work = functools.partial(refusing_malformed(self._compile), params, template, prompt_tail)
        try:
            return await asyncio.get_running_loop().run_in_executor(self._threads, work)
        except GrammarError as error:
            raise bad_request(f"the schema can't be enforced: {error}") from None

    def compiler(self) -> GrammarCompiler:
        """It is made when it is first needed."""
        with self._making_compiler:
            self._compiler = self._compiler or GrammarCompiler(self._model.tokenizer, self._model.vocabulary_size)
            return self._compiler

    def _compile(self, params: ChatParameters, template: ChatTemplate, prompt_tail: str) -> Grammar:
        compiler = self.compiler()
        lark = Lark(compiler.control_tokens)
        family = template.family
        functions = [Function.of(tool["function"]) for tool in params.callable_tools]
        for function in functions:
            refuse_unwritable(function.schema, compiler.control_tokens)
        options = [_calls(lark, functions, params, template)] if functions else []
        if not params.must_call and params.answer_schema is not None:
            refuse_unwritable(params.answer_schema, compiler.control_tokens)
            options.append(family.answer_grammar(lark, lark.json(closed(params.answer_schema))))
        thought = family.thought_grammar(lark, prompt_tail, template.tokenizer.chat_template or "")
        if not thought and family.parse("{}", prompt_tail, []).reasoning:
            raise GrammarError("the prompt opens reasoning, and this model's tool_format does not say how that ends")
        end = lark.one_of(map(lark.token, sorted(template.end_tokens)))
        # A reply has no other way to end, but vLLM takes its tokenizer's end token only where the grammar is complete.
        text = lark.grammar(f"{thought} {lark.one_of(options)} {end}?")
        if len(text) > _MAX_CHARACTERS:
            raise GrammarError(f"its grammar has {len(text)} characters, and the limit is {_MAX_CHARACTERS}")
        return compiler.compile(text)


def _calls(lark: Lark, functions: list[Function], params: ChatParameters, template: ChatTemplate) -> str:
    if not (syntaxes := template.family.call_syntaxes):
        raise bad_request("this model's tool_format has no call_syntaxes, so a call can't be enforced")
    several = params.parallel_tool_calls and isinstance(params.tool_choice, str) and not template.format.takes_one_call
    return lark.one_of(syntax.expression(lark, functions, several=several) for syntax in syntaxes)
