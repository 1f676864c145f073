"""A model server's traces over HTTP: the routes that open, read and close one, and what a call leaves in it."""

from collections.abc import Callable
from typing import Annotated

from fastapi import Path

from models_servers.tokens.traces import OpenTrace, Traces
from ng_core.jsontext import Json, dumps, loads_within
from ng_core.protocol.apis import as_responses, as_rllm
from ng_core.protocol.body import Done
from ng_core.protocol.episode import OpenedTrace, Trace, TraceOptions
from ng_core.protocol.error_types import ErrorType
from ng_core.protocol.errors import MeshError, abandoned_call
from ng_core.protocol.headers import ROLLOUT_SEED, ROLLOUT_SESSION
from ng_core.protocol.rollout import Rollout
from ng_core.server.base import Context
from ng_core.server.call import Call, JsonReply
from ng_core.server.routes import Route

# It goes before a sampling route, to make a rollout's URL.
SIGNED = "/rollouts/{id}~{signature}"
# For `openapi_extra`, since the handlers serve the plain paths too.
SIGNED_PARAMETERS = {
    "parameters": [
        {"name": name, "in": "path", "required": True, "schema": {"type": "string"}} for name in ("id", "signature")
    ]
}
RolloutId = Annotated[str, Path(pattern=r"^[a-zA-Z0-9_.-]{1,128}$")]
# The fields of a request to any API that hold what the model is asked.
_PROMPT_FIELDS = ("messages", "input", "prompt")
# The call never got to the model, or its caller has left. The same call may well be answered later.
_UNANSWERED = (ErrorType.OVERLOADED, ErrorType.CALL_ABANDONED, ErrorType.CONNECTION_LOST)
# Inspect's `openai` provider says this to learn whether reasoning can be summarized, and takes a 400 for "no".
_INSPECTS_PROBE = [{"role": "user", "content": "Please say 'hello, world'"}]


class Tracing:
    def __init__(self, context: Context, lease: float, has_tokens: bool, paused_seconds: Callable[[], float]) -> None:
        self.traces = Traces(lease)
        self._context = context
        self._has_tokens = has_tokens
        self._paused_seconds = paused_seconds

    def routes(self) -> list[Route]:
        return [
            Route("PUT", "/rollouts/{id}", self.open_trace, limited=False),
            Route("GET", "/rollouts/{id}", self.read_trace, response_model=Trace, limited=False),
            Route("DELETE", "/rollouts/{id}", self.close_trace, limited=False),
        ]

    async def open_trace(self, id: RolloutId, options: TraceOptions, call: Call) -> OpenedTrace:
        """Open a trace. With `X-Rollout-Session: open`, only renew it."""
        if call.header_values.get(ROLLOUT_SESSION) != "open" and not self.traces.open.peek(id):
            self.traces.open.add(id, OpenTrace(Rollout(id, call.header_values.get(ROLLOUT_SEED)), options))
        trace = self.traces.get(id)
        return OpenedTrace(
            path=trace.path,
            replies=len(trace.replies),
            lease=self.traces.open.seconds,
            has_tokens=self._has_tokens,
            paused_seconds=self._paused_seconds(),
        )

    async def read_trace(self, id: RolloutId, replies: bool = False) -> JsonReply:
        """The rollout's exchanges so far. With `replies`, also each reply as a response."""
        trace = self.traces.get(id)
        unanswered = next(iter(trace.unanswered.values()), None)
        if trace.calls.running and not unanswered:
            unanswered = self._told(abandoned_call())
        fields: Json = {
            "has_tokens": self._has_tokens,
            "exchanges": [one.model_dump() if one.kept or one.pictures else vars(one) for one in trace.exchanges],
            "fault": trace.fault,
            "last_error": trace.last_error,
            "unanswered": unanswered,
            "overflowed": trace.overflows > 0,
            "ends_in_overflow": trace.overflows > trace.overflows_passed,
            "model_seconds": trace.calls.seconds,
            "replies": [],
        }
        if replies:
            fields["replies"] = [_as_response(reply) for reply in trace.replies]
            fields |= {"sampling": trace.sampling, "last_request": trace.last_request}
        return JsonReply(fields)

    async def close_trace(self, id: RolloutId) -> Done:
        """Forget a trace."""
        self.traces.open.pop(id)
        return Done()

    def trace_of(self, call: Call) -> OpenTrace | None:
        """The trace that a call to a rollout's URL belongs to. A wrong signature is refused."""
        path = call.path_params
        return self.traces.signed(path["id"], path["signature"]) if "signature" in path else None

    def note_answer(self, trace: OpenTrace, call: Call, overflows_before: int) -> None:
        """`overflows_before` is the trace's count when the call began."""
        trace.last_error = None
        trace.overflows_passed = max(trace.overflows_passed, overflows_before)
        self._mark_answered(trace, call)

    def note_failure(self, call: Call, error: MeshError) -> None:
        """An agent may swallow the error and report a reward, so the trace must know."""
        if (trace := self.trace_of(call)) is None:
            return
        if self._is_probe(call, error):
            return
        trace.last_error = told = self._told(error)
        if error.type == ErrorType.CONTEXT_LENGTH_EXCEEDED:
            # This is an outcome of the episode, and the agent may go on with a shorter prompt.
            trace.overflows += 1
            self._mark_answered(trace, call)
        elif error.type in _UNANSWERED or error.status == 503:  # That one only asks the agent to come back.
            told["retryable"] = True
            trace.unanswered[hash(call.data)] = told
        elif error.status >= 500:
            trace.fault = trace.fault or told
        else:
            trace.unanswered[self._prompt_hash(call) or hash(call.data)] = told

    def _is_probe(self, call: Call, error: MeshError) -> bool:
        """Tell whether a client only wanted to learn what kind of server this is."""
        if error.type == ErrorType.NOT_FOUND:
            return not self._prompt_hash(call)
        return error.type == ErrorType.INVALID_REQUEST and self._prompt_hash(call) == hash(dumps(_INSPECTS_PROBE))

    def _told(self, error: MeshError) -> Json:
        return error.to_json() | {"message": self._context.scrub(error.message), "server": self._context.key}

    def _mark_answered(self, trace: OpenTrace, call: Call) -> None:
        if not trace.unanswered:
            return
        trace.unanswered.pop(hash(call.data), None)
        if prompt_hash := self._prompt_hash(call):
            trace.unanswered.pop(prompt_hash, None)

    def _prompt_hash(self, call: Call) -> int | None:
        """What a call has in common with one that asks the same with other parameters. None if it has no prompt."""
        try:
            request = loads_within(call.data, self._context.max_nesting)
        except ValueError:
            return None
        if not isinstance(request, dict):
            return None
        prompt = next(filter(None, map(request.get, _PROMPT_FIELDS)), None)
        if isinstance(prompt, str):
            prompt = [{"role": "user", "content": prompt}]
        return hash(dumps(prompt)) if prompt else None


def _as_response(reply: Json) -> Json:
    if "output" in reply:
        return reply
    if "model_output" in reply:
        return as_rllm.response(reply, {})
    choice = reply["choices"][0]
    as_chat_choice = {"message": {"content": choice.get("text")}} | choice | {"logprobs": None}
    return as_responses.reply(reply | {"choices": [as_chat_choice]}, {"model": ""})
