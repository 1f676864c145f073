"""An agent that has others' code play the episode. That code gets the model's URL; the trace shows what it did."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Annotated, Any, Protocol

from pydantic import Field, FiniteFloat, ValidationError

from agent_servers.clients.model import ModelClient
from agent_servers.result import Part, Result
from agent_servers.rllm import RllmEpisode, read_episode
from agent_servers.server import Agent, AgentConfig, RunMode
from agent_servers.transcript import Transcript
from ng_core.config.schema import Operational, Positive
from ng_core.jsontext import Json
from ng_core.protocol.apis import as_responses
from ng_core.protocol.apis.sampling import sampling_of
from ng_core.protocol.body import Body
from ng_core.protocol.episode import Trace
from ng_core.protocol.error_types import ErrorType
from ng_core.protocol.errors import MeshError, describe_invalid
from ng_core.protocol.failure import Progress, RolloutFailure
from ng_core.protocol.responses import Response
from ng_core.protocol.rollout import Rollout
from ng_core.protocol.rows import OUTPUT_FIELDS

_OVERFLOW = ErrorType.CONTEXT_LENGTH_EXCEEDED
# How code that has raised an exception shows, here or on the far side.
_GAVE_UP = (ErrorType.AGENT_ERROR, ErrorType.HTTP_ERROR, _OVERFLOW)
_PARAMS = "responses_create_params"
# The fields of a request to any API that say what the model saw.
_CONVERSATION = ("instructions", "input", "messages", "prompt", "tools")
_CUT = {"status": "incomplete"}


class DelegatingConfig(AgentConfig):
    timeout: Annotated[Positive, Operational] = Field(
        default=600,
        description="Seconds for one episode, without the model's pauses for weights. Then the rollout fails.",
    )


class AgentOutcome(Body):
    """What the code says of its episode. Further fields go to the output."""

    episode: RllmEpisode | None = None
    reward: FiniteFloat | None = Field(default=None, strict=True)
    answer: str | None = None


class Score(Protocol):
    async def __call__(self, played: Json, *, may_redo: bool) -> Json: ...


class DelegatingAgent(Agent):
    config: DelegatingConfig

    async def delegate(self, row: Json, model: ModelClient, mode: RunMode) -> Any:
        """An answer, a reward, or a mapping with `answer`, `reward` or rLLM's `episode`."""
        raise NotImplementedError

    async def score(self, row: Json, rollout: Rollout, played: Json, *, may_redo: bool) -> Json:
        return await self.verifier().score(row, rollout, played, may_redo=may_redo)

    async def roll_out(self, row: Json, rollout: Rollout, model: ModelClient, mode: RunMode) -> Result:
        play = partial(self.delegate, row, model, mode)
        return await self.result_of(play, partial(self.score, row, rollout), row, model, mode)

    async def result_of(
        self, play: Callable[[], Awaitable[Any]], score: Score, row: Json, model: ModelClient, mode: RunMode
    ) -> Result:
        """For an agent whose playing and scoring share a session, and so can't be `delegate` and `score`."""
        try:
            async with model.traced_for_others(sampling_of(row[_PARAMS])):
                outcome = _outcome_of(await play())
        except MeshError as error:
            if not (model.trace and model.trace.ends_in_overflow and error.type in _GAVE_UP):
                raise _explained(error, row, model.trace) from error.__cause__
            limit: str | None = "context_length"
        else:
            limit = outcome.episode.unscored_limit if outcome.episode else None
        if limit:
            # The model has run into a limit. It must not escape a low score because the code gave up on that.
            outcome = AgentOutcome() if self.resources else AgentOutcome(reward=0)
        played = _played(row, model.trace, outcome.answer)
        if limit:
            played = {"response": played["response"] | _CUT, "termination": limit}
        extra = {name: value for name, value in (outcome.model_extra or {}).items() if name not in OUTPUT_FIELDS}
        if (used := _as_used(row[_PARAMS], model.trace)) != row[_PARAMS]:
            extra[_PARAMS] = used
        if outcome.episode:
            try:
                scored = read_episode(outcome.episode, model.trace if mode.episode else None)
            except ValueError as error:
                raise MeshError(ErrorType.BAD_REPLY, str(error)) from None
            return Result(extra | played | scored.fields, scored.parts)
        if outcome.reward is not None:
            fields = extra | played | {"reward": outcome.reward}
        elif self.resources:
            await self.refuse_conversations()
            fields = extra | await score(played, may_redo=not (mode.episode or extra))
        else:
            raise MeshError(
                ErrorType.BAD_CONFIG, "the agent's code gave an answer, but there is no resources_server to score it"
            )
        return Result(fields, [Part("policy", fields, None)])


def _explained(error: MeshError, row: Json, trace: Trace | None) -> MeshError:
    """The code's failure, or the model's passing refusal that led to it, with what the model had said."""
    if (
        trace
        and trace.last_error
        and trace.last_error.retryable
        and not trace.fault
        and error.type != ErrorType.TIMEOUT
    ):
        error = trace.last_error.as_error()
    response = _transcript(row, trace.replies).response() if trace and trace.replies else None
    return RolloutFailure.after(error, Progress(response=response))


def _outcome_of(value: Any) -> AgentOutcome:
    if isinstance(value, AgentOutcome):  # An empty one has the model's replies scored as they are.
        return value
    if isinstance(value, dict):
        fields = dict(value)
    elif isinstance(value, str):
        fields = {"answer": value}
    else:
        fields = {"reward": value}
    if hasattr(fields.get("reward"), "__float__"):  # A bool, or a scalar of numpy or torch.
        fields["reward"] = float(fields["reward"])
    try:
        outcome = AgentOutcome.model_validate(fields)
    except ValidationError as error:
        raise MeshError(ErrorType.BAD_REPLY, f"the agent's result is unusable: {describe_invalid(error)}") from None
    if outcome.episode and outcome.episode.failure:
        raise MeshError(ErrorType.AGENT_ERROR, outcome.episode.failure, status=502, retryable=True)
    if outcome.episode is None and outcome.reward is None and outcome.answer is None:
        raise MeshError(ErrorType.BAD_REPLY, "the agent's code gave no answer, reward or episode")
    return outcome


def _played(row: Json, trace: Trace | None, answer: str | None) -> Json:
    """The model's replies as one response that ends with `answer`. Fails if a reward could not be the model's."""
    refusal = trace.last_error if trace else None
    if refusal and (refusal.type != _OVERFLOW or not (trace and trace.replies)):
        raise refusal.as_error()
    if trace and trace.unanswered:
        raise trace.unanswered.as_error()
    if trace and not trace.replies:
        raise MeshError(
            ErrorType.MODEL_NOT_CALLED, "the agent's code never reached the model at the URL that it was given"
        )
    response, cut_short = response_ending_with(answer, row, trace.replies if trace else [])
    ending = "context_length" if refusal and refusal.type == _OVERFLOW else cut_short or "completed"
    return {"response": response | _last_call(trace), "termination": ending}


def response_ending_with(answer: str | None, row: Json, replies: list[Json]) -> tuple[Json, str | None]:
    """The replies as one response, and why the one with the answer did not end by itself."""
    transcript = _transcript(row, replies)
    source = _reply_that_says(answer, replies)
    cut_short = (_transcript(row, [source]) if source else transcript).cut_short
    # An answer that the code has taken from a cut reply is no more finished than that reply.
    status = _CUT if cut_short else {}
    if not transcript.started or answer not in (None, Response.model_validate(transcript.response()).final_text):
        chat_completion = {"choices": [{"message": {"content": answer}}]}
        transcript.add_turn(as_responses.reply(chat_completion, {"model": ""}))
    return transcript.response() | status, cut_short


def _reply_that_says(answer: str | None, replies: list[Json]) -> Json | None:
    """The code may have picked one of several samples."""
    if not (answer and (answer := answer.strip())):
        return None
    return next(
        (reply for reply in reversed(replies) if Response.model_validate(reply).final_text.strip() == answer), None
    )


def _last_call(trace: Trace | None) -> Json:
    """The code writes its own prompts, so only a call shows the conversation that the model saw."""
    if not trace:
        return {}
    request = {name: value for name, value in trace.last_request.items() if name in _CONVERSATION}
    return {"last_call": request | trace.sampling[-1] | {"output": trace.replies[-1]["output"]}}


def _as_used(params: Json, trace: Trace | None) -> Json:
    """The row's request with the sampling that the code chose instead, and without what differed among its calls."""
    if not (trace and trace.sampling):
        return params
    used = dict(params)
    for name in sampling_of(params):
        first, *others = (settings.get(name) for settings in trace.sampling)
        if first is not None and all(other == first for other in others):
            used[name] = first
        else:
            used.pop(name, None)
    return used


def _transcript(row: Json, replies: list[Json]) -> Transcript:
    transcript = Transcript(row[_PARAMS])
    for reply in replies:
        transcript.add_turn(reply)
    return transcript
