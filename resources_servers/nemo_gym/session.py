"""One rollout on NeMo Gym's server, in the calls that its own agents make."""

import asyncio
import contextlib
import re
from typing import Any

from pydantic import ValidationError

from ng_core.background import alongside
from ng_core.client.http import HttpReply
from ng_core.jsontext import Json, dumps, loads
from ng_core.protocol.body import Model
from ng_core.protocol.conversation import EnvironmentTurn
from ng_core.protocol.error_types import ErrorType
from ng_core.protocol.errors import MeshError, describe_invalid, describe_problems, state_lost
from ng_core.protocol.rollout import Rollout
from ng_core.protocol.sessions import RESERVED_TOOL_NAMES
from resources_servers.nemo_gym.bodies import PARAMS, ResetResult, StepResult, their_response, their_row, verdict_in
from resources_servers.nemo_gym.process import NemoGymProcess
from resources_servers.nemo_gym.relay import ModelRelay

_EXCERPT_BYTES = 2000
_NOT_TOOLS = RESERVED_TOOL_NAMES | {"mcp"}


class Session:
    def __init__(self, rollout: Rollout, row: Json, process: NemoGymProcess, relay: ModelRelay, timeout: float) -> None:
        self._rollout = rollout
        self._row = their_row(row)
        self._process = process
        self._relay = relay
        self._timeout = timeout
        self._cookies: dict[str, str] = {}
        # Once set, the rollout can't be scored, whatever its agent goes on to do.
        self._fault: MeshError | None = None
        # These two are set only in an episode of reset and step.
        self._reset: ResetResult | None = None
        self._steps: list[StepResult] = []

    @property
    def tools(self) -> list[Json]:
        """NeMo Gym's servers list no tools: each row declares its own."""
        return [tool for tool in self._row[PARAMS].get("tools", ()) if tool.get("type") == "function"]

    async def seed(self) -> None:
        reply = await self._post("/seed_session", self._row)
        if reply.status == 404:
            raise _wrong_agent("is played by reset and step, so only a live rollout of gymnasium_agent can be scored")
        self._fields_of(reply, "/seed_session")

    async def call_tool(self, name: str, arguments: Json) -> bytes:
        """A refusal is the tool's result, as for NeMo Gym's agent. An exception that the tool has not caught is not."""
        is_declared = any(tool.get("name") == name for tool in self.tools)
        if name in _NOT_TOOLS or not (is_declared and re.fullmatch(r"\w[\w.-]*", name, re.ASCII)):
            return dumps({"error": f"unknown tool '{name}'"})
        reply = await self._post(f"/{name}", arguments)
        if reply.status < 500 or (reply.status == 500 and reply.body.startswith(b'{"detail"')):
            return reply.body
        self._fault = _failure_of(reply, f"/{name}")
        raise self._fault

    async def reset(self) -> EnvironmentTurn:
        reply = await self._post("/reset", self._row)
        if reply.status == 404:
            raise _wrong_agent("has no /reset, so gymnasium_agent can't play it")
        self._reset = self._read(ResetResult, reply, "/reset")
        return EnvironmentTurn(messages=_as_messages(self._reset.observation))

    async def step(self, model_reply: Json) -> EnvironmentTurn:
        body = self._row | {"response": their_response(model_reply)}
        if self._reset and self._reset.info.get("supports_step_idempotency"):
            body["_ng_step_request_id"] = f"{self._rollout.id}.{len(self._steps)}"
        step = self._read(StepResult, await self._post("/step", body), "/step")
        self._steps.append(step)
        if step.terminated or step.truncated:
            return EnvironmentTurn(ended=True)
        results = [
            {"type": "function_call_output", "call_id": result["call_id"], "output": result["output"]}
            for result in step.info.get("tool_outputs", ())
        ]
        return EnvironmentTurn(messages=results + _as_messages(step.observation))

    async def verify(self, response: Json, server: str) -> Json:
        if self._fault:
            raise self._fault
        if self._reset:
            return self._sum_of_steps()
        reply = await self._post("/verify", self._row | {"response": their_response(response)})
        return verdict_in(self._fields_of(reply, "/verify"), self._row, server)

    async def close(self) -> None:
        """Only some servers of reset and step can be told that an episode is over."""
        if self._reset and self._reset.info.get("supports_explicit_close"):
            with contextlib.suppress(MeshError):
                await self._exchange("/close", {})

    def _sum_of_steps(self) -> Json:
        if not self._steps:
            raise MeshError(ErrorType.NO_SCORE, "the episode has had no step")
        last = self._steps[-1]
        rewards = [step.reward for step in self._steps]
        ending = {"terminated": last.terminated, "truncated": last.truncated or not last.terminated}
        return {"reward": sum(rewards), "turn_rewards": rewards, **ending, "info": last.info}

    async def _post(self, path: str, body: Json) -> HttpReply:
        if self._fault:
            raise self._fault
        try:
            return await self._exchange(path, body)
        except MeshError as error:
            self._fault = error
            raise
        except asyncio.CancelledError:
            self._fault = state_lost(f"{path} was interrupted")
            raise

    async def _exchange(self, path: str, body: Json) -> HttpReply:
        headers = {"cookie": "; ".join(self._cookies.values())}
        with (
            self._relay.watching(self._rollout) as (prefix, model_failure),
            alongside(self._process.send(prefix + path, dumps(body), headers)) as [call],
        ):
            either: list[asyncio.Future[Any]] = [call, model_failure]
            await asyncio.wait(either, timeout=self._timeout, return_when=asyncio.FIRST_COMPLETED)
            if model_failure.done():
                raise model_failure.result()
            if not call.done():
                raise MeshError(ErrorType.TIMEOUT, f"{path} ran past its call_timeout of {self._timeout:g} s")
        reply = call.result()
        for cookie in reply.headers.getall("set-cookie", ()):
            self._cookies[cookie.partition("=")[0]] = cookie.partition(";")[0]
        return reply

    def _fields_of(self, reply: HttpReply, path: str) -> Json:
        with contextlib.suppress(ValueError):
            if reply.status == 200 and isinstance(fields := loads(reply.body), dict):
                return fields
        self._fault = _failure_of(reply, path)
        raise self._fault

    def _read(self, model: type[Model], reply: HttpReply, path: str) -> Model:
        try:
            return model.model_validate(self._fields_of(reply, path))
        except ValidationError as error:
            self._fault = MeshError(ErrorType.BAD_REPLY, f"NeMo Gym's {path}: {describe_invalid(error)}")
            raise self._fault from None


def _as_messages(observation: str | None) -> list[Json]:
    return [{"type": "message", "role": "user", "content": observation}] if observation else []


def _wrong_agent(reason: str) -> MeshError:
    return MeshError(ErrorType.BAD_CONFIG, f"this server of NeMo Gym's {reason}", status=422)


def _failure_of(reply: HttpReply, path: str) -> MeshError:
    said = reply.body[:_EXCERPT_BYTES].decode(errors="replace")
    message = f"NeMo Gym's {path} answered {reply.status}: {said}"
    if reply.status == 422:
        with contextlib.suppress(ValueError, LookupError, TypeError):
            message = f"NeMo Gym's {path} refuses the row: {describe_problems(loads(reply.body)['detail'])}"
        return MeshError(ErrorType.INVALID_TASK, message)
    return MeshError(ErrorType.ENVIRONMENT_ERROR, message, retryable=reply.status in (502, 503, 504))
