"""A model server on top of an engine. Every sampled token reaches the trace, and later prompts, untouched."""

import asyncio
import functools
import hashlib
import logging
from collections import Counter
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import asdict, replace
from typing import TYPE_CHECKING

from models_servers.server import Caller, ModelServer
from models_servers.tokens.choices import ChoiceSampler
from models_servers.tokens.config import TokenConfig
from models_servers.tokens.engine import Engine
from models_servers.tokens.families.known import FAMILIES, family_named
from models_servers.tokens.grammars.replies import ReplyGrammars
from models_servers.tokens.kept import KeptCompletions
from models_servers.tokens.messages import digests
from models_servers.tokens.parameters import ChatParameters, CompletionParameters
from models_servers.tokens.pictures import PictureMarks
from models_servers.tokens.prompts import PromptBuilder
from models_servers.tokens.replies import choice_of, exchange_of, text_choice, token_fields
from models_servers.tokens.sampling import Generation, chat_logprobs
from models_servers.tokens.template import ChatTemplate
from models_servers.tokens.traces import OpenTrace, TracedPrompt
from models_servers.tokens.transcribing import transcribe
from models_servers.tokens.weight_store import WeightStore
from ng_core.background import alongside, together
from ng_core.jsontext import Json, dumps
from ng_core.modeling.weights import Shapes
from ng_core.protocol.apis.bodies import completion, refusing_malformed
from ng_core.protocol.body import check
from ng_core.protocol.episode import Tokens
from ng_core.protocol.errors import bad_request
from ng_core.protocol.feedback import CompletionName, KeptCompletion
from ng_core.protocol.transcripts import Transcript, Vocabulary
from ng_core.protocol.weights import WeightsOrigin
from ng_core.server.base import Context
from ng_core.server.routes import Route

if TYPE_CHECKING:
    from ng_core.modeling.language_model import Description

logger = logging.getLogger(__name__)
# The variables by which chat templates turn reasoning on and off.
_THINKING_SWITCHES = ("enable_thinking", "thinking")


class TokenModel(ModelServer):
    has_tokens = True
    config: TokenConfig

    def __init__(self, config: TokenConfig, context: Context) -> None:
        super().__init__(config, context)
        folder = config.weights_dir / context.state_dir.name if config.weights_dir else context.state_dir
        self.source = config.model_source()
        self.weights = WeightStore(folder, WeightsOrigin(**asdict(self.source)))
        self._token_counts = Counter(prompt_tokens=0, cached_tokens=0, sampled_tokens=0)
        self._kept = KeptCompletions(config.keep_completions, config.completion_lease)
        self._prompts_by_thinking: dict[str, PromptBuilder] = {}

    def paused_seconds(self) -> float:
        return self.weights.paused_seconds()

    def start_engine(self, model: "Description") -> AbstractAsyncContextManager[Engine]:
        raise NotImplementedError

    def weight_layouts(self) -> list[Callable[[], Shapes]]:
        """A push must fit one of these. They are worked out at the first one."""
        from ng_core.modeling.published_shapes import weight_shapes, without_extra_layers

        published = functools.cache(lambda: weight_shapes(self.source))
        return [lambda: without_extra_layers(published(), self.model.layers), published]

    @asynccontextmanager
    async def lifespan(self) -> AsyncIterator[None]:
        config = self.config
        logger.info("loading %s; a first run downloads it", config.model_files)
        from ng_core.modeling.language_model import describe
        from ng_core.modeling.vision.processor import load_processor

        model = describe(self.source)
        self.picture_processor = load_processor(self.source, model.tokenizer)
        self.template = self._template_of(model, {})
        model = replace(model, end_tokens=self.template.end_tokens)
        self.model = model
        self.grammars = ReplyGrammars(model)
        async with super().lifespan(), self.start_engine(model) as self.engine:
            self._window = min(self.engine.window, config.max_model_len or self.engine.window)
            self._prompts = PromptBuilder(self.template, model, config, self._window)
            self._sampler = ChoiceSampler(self.engine, model, config, self._kept)
            self.weights.origin.context_length = self.engine.window
            await self.weights.attach(self.engine, self.weight_layouts(), model.tied_embeddings)
            with alongside(self._kept.by_id.expire_forever()):
                yield

    def routes(self) -> list[Route]:
        return [
            *super().routes(),
            *self.weights.routes(),
            Route("POST", "/kept_completion", self.find_kept_completion, limited=False),
            Route("POST", "/transcribe", self.transcribe_chat),
            Route("GET", "/vocabulary", self.describe_vocabulary, limited=False),
        ]

    def gauges(self) -> dict[str, float]:
        return super().gauges() | {"completions_kept": len(self._kept), **self._token_counts}

    async def chat(self, request: Json, caller: Caller) -> Json:
        params = check(ChatParameters, request)
        if params.needs_grammar and not self.engine.takes_grammars:
            raise bad_request("this engine takes no grammar, so it can't enforce a response_format or a tool_choice")
        params.max_tokens = params.max_completion_tokens or params.max_tokens
        template, prompt = await asyncio.to_thread(self._chat_prompt, params, caller.trace)
        room = self._prompts.room_after(prompt, caller.trace)
        tools = params.callable_tools
        prompt_tail = template.prompt_tail(prompt.ids)
        grammar = await self.grammars.of(params, template, prompt_tail)

        async def show(choice: int, so_far: str) -> None:
            if caller.stream and template.format.knows_reasoning:
                parsed = template.family.settled(so_far, prompt_tail, tools)
                # Once there is text, the reasoning is complete, and has gone out in full.
                await caller.stream.advance(choice, "reasoning", parsed.reasoning)
                await caller.stream.advance(choice, "text", parsed.text)

        top_logprobs = params.top_logprobs if params.logprobs else None
        generations = await self._sampler.sample(
            prompt, params, caller, room=room, top_logprobs=top_logprobs, show=show, grammar=grammar
        )
        choices = []
        for index, generation in enumerate(generations):
            parsed = template.parse(generation.text, prompt.ids, tools, generation.ids[-1])
            if template.format.takes_one_call or not params.parallel_tool_calls:
                parsed = replace(parsed, calls=parsed.calls[:1])
            choice = choice_of(index, parsed, generation.cut)
            if generation.stop_string:
                choice["stop_reason"] = generation.stop_string  # As vLLM has it.
            message = choice["message"]
            if parsed.reasoning:
                message["reasoning_content"] = parsed.reasoning
            if caller.trace:
                # An agent sends the reply back as it got it, or with the stop string put back.
                forms = (message, message | {"content": parsed.text + generation.stop_string})
                found_by = [digests([form], prompt.digest)[0] for form in forms]
                exchange = exchange_of(caller.response_id, prompt, params, index, generation)
                caller.trace.add(exchange, found_by, message)
            message |= self._token_fields(caller, prompt, generation)
            if caller.wants_token_ids:
                message["generation_text"] = generation.text
            choice["logprobs"] = chat_logprobs(generation.tokens, self.model.tokenizer) if params.logprobs else None
            choices.append(choice)
        return self._reply(caller, [prompt], [generations], choices)

    async def count_tokens(self, request: Json, caller: Caller) -> int:
        _, prompt = await asyncio.to_thread(self._chat_prompt, check(ChatParameters, request), caller.trace)
        return len(prompt)

    async def responses(self, request: Json, caller: Caller) -> Json:
        response = await super().responses(request, caller)
        habits = self.template.format.habits
        name = next((name for name, family in FAMILIES.items() if family is self.template.family), None)
        # A saved rollout keeps this, so that an export can write out what the template alone would drop.
        if name and request.get("tools") and not (habits.shows_tools and habits.writes_calls):
            response["chat_format"] = {"tool_format": name, "habits": habits.unusual()}
        return response

    async def complete(self, request: Json, caller: Caller) -> Json:
        params = check(CompletionParameters, request)
        prompts = await asyncio.to_thread(
            lambda: [self._prompts.for_completion(p, params.suffix, params.pictures) for p in params.prompts]
        )
        rooms = [self._prompts.room_after(prompt, caller.trace) for prompt in prompts]
        echoes = [self._echo_of(given) if params.echo else "" for given in params.prompts]
        sampled = await together(
            self._complete_one(prompt, params, caller, room, number * params.n, echoes[number])
            for number, (prompt, room) in enumerate(zip(prompts, rooms, strict=True))
        )
        choices: list[Json] = []
        for prompt, echo, generations in zip(prompts, echoes, sampled, strict=True):
            for generation in generations:
                if caller.trace and generation.tokens:
                    caller.trace.add(exchange_of(caller.response_id, prompt, params, len(choices), generation))
                choice = text_choice(len(choices), prompt, echo, generation, params, self.model.tokenizer)
                choices.append(choice | self._token_fields(caller, prompt, generation))
        return self._reply(caller, prompts, sampled, choices) | {"object": "text_completion"}

    async def _complete_one(
        self, prompt: TracedPrompt, params: CompletionParameters, caller: Caller, room: int, first_index: int, echo: str
    ) -> list[Generation]:
        only_echoes = params.max_tokens == 0

        async def show(choice: int, so_far: str) -> None:
            if caller.stream and not only_echoes:
                await caller.stream.advance(first_index + choice, "text", echo + so_far)

        generations = await self._sampler.sample(
            prompt,
            params,
            caller,
            # An engine draws at least one token.
            room=1 if only_echoes else room,
            top_logprobs=params.logprobs,
            show=show,
            scores_prompt=params.echo and params.logprobs is not None,
            # A report names a completion by its id, which several prompts would share.
            may_keep=len(params.prompts) == 1 and not params.echo,
        )
        return [replace(one, tokens=[], text="", cut=True) for one in generations] if only_echoes else generations

    def _echo_of(self, prompt: str | list[int]) -> str:
        return prompt if isinstance(prompt, str) else self.template.decode(prompt)

    async def find_kept_completion(self, name: CompletionName) -> KeptCompletion:
        """The tokens of a completion that was kept for feedback."""
        kept, choice = self._kept.find(name)
        prompt = TracedPrompt(list(kept.prompt_ids))
        generation = kept.generations[choice]
        return KeptCompletion(
            exchange=exchange_of(kept.id, prompt, kept.params, choice, generation),
            model_name=self.config.model_files,
            choices=kept.params.n,
            prompt=self.template.decode(prompt.ids),
            completion=generation.text,
        )

    async def transcribe_chat(self, chat: Transcript) -> Tokens:
        """The tokens that a rollout would have if the model had sampled this chat's replies."""
        return await asyncio.to_thread(refusing_malformed(transcribe), chat, self.template, self._window)

    async def describe_vocabulary(self) -> Vocabulary:
        """A digest of what each id means."""
        tokens = await asyncio.to_thread(lambda: sorted(self.model.tokenizer.get_vocab().items()))
        return Vocabulary(size=len(tokens), digest=hashlib.sha256(dumps(tokens)).hexdigest())

    def _template_of(self, model: "Description", variables: Json) -> ChatTemplate:
        config = self.config
        family = family_named(config.tool_format) if config.tool_format else None
        pictures = PictureMarks(self.picture_processor) if self.picture_processor else None
        options = config.chat_template_kwargs | variables
        return ChatTemplate(model.tokenizer, model.end_tokens, options, family, pictures)

    def _chat_prompt(self, params: ChatParameters, trace: OpenTrace | None) -> tuple[ChatTemplate, TracedPrompt]:
        prompts = self._prompts_with(params.thinking.type) if params.thinking else self._prompts
        return prompts.template, refusing_malformed(prompts.for_chat)(params, trace)

    def _prompts_with(self, thinking: str) -> PromptBuilder:
        """A template may behave otherwise with its switch set, so it is probed again."""
        if thinking not in self._prompts_by_thinking:
            template = self._template_of(self.model, dict.fromkeys(_THINKING_SWITCHES, thinking == "enabled"))
            self._prompts_by_thinking[thinking] = PromptBuilder(template, self.model, self.config, self._window)
        return self._prompts_by_thinking[thinking]

    def _token_fields(self, caller: Caller, prompt: TracedPrompt, generation: Generation) -> Json:
        is_wanted = self.config.return_token_id_information or caller.wants_token_ids
        return token_fields(prompt, generation) if is_wanted else {}

    def _reply(
        self, caller: Caller, prompts: list[TracedPrompt], by_prompt: list[list[Generation]], choices: list[Json]
    ) -> Json:
        read = sum(map(len, prompts))
        sampled = sum(len(generation.tokens) for generations in by_prompt for generation in generations)
        reply = completion(caller.response_id, self.config.model_name, choices, read, sampled)
        # A prompt is counted once, so what its choices share with each other is no hit.
        cached = sum(min(generation.cached_tokens for generation in generations) for generations in by_prompt)
        reply["usage"]["prompt_tokens_details"] = {"cached_tokens": cached}
        self._token_counts.update(prompt_tokens=read, cached_tokens=cached, sampled_tokens=sampled)
        return reply
