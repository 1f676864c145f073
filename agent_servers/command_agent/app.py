"""A command-line agent, or harness, that runs inside the task's sandbox and calls the model at the rollout's URL."""

import asyncio
from dataclasses import dataclass
from functools import partial
from urllib.parse import urlsplit

from agent_servers.clients.model import ModelClient
from agent_servers.clients.resources import SessionClient
from agent_servers.command_agent.config import CommandAgentConfig
from agent_servers.delegating import AgentOutcome, DelegatingAgent
from agent_servers.result import Result
from agent_servers.server import RunMode
from ng_core.background import alongside
from ng_core.jsontext import Json
from ng_core.protocol.error_types import ErrorType
from ng_core.protocol.errors import MeshError
from ng_core.protocol.failure import with_progress
from ng_core.protocol.harness import HarnessExit, HarnessOrder
from ng_core.protocol.responses import as_items, text_of
from ng_core.protocol.rollout import Rollout

# With more, the end might be lost when the message of an error is cut.
_TAIL_CHARACTERS = 1200
_TEXT_PARTS = ("input_text", "text")


@dataclass
class Attempt:
    """One rollout's run of the harness."""

    session: SessionClient
    instruction: str
    time_limit: float
    exit: HarnessExit | None = None
    timed_out: bool = False
    is_being_scored: bool = False


class CommandAgent(DelegatingAgent):
    config: CommandAgentConfig

    async def roll_out(self, row: Json, rollout: Rollout, model: ModelClient, mode: RunMode) -> Result:
        instruction = _instruction_of(row["responses_create_params"])
        resources = self.verifier()
        session = SessionClient(resources, await resources.listing(), row, rollout)
        try:
            # Before the trace opens, so that a pause for weights during the wait for a sandbox buys no time.
            tasks_limit = (await session.open_harness()).time_limit
            time_limit = tasks_limit * self.config.timeout_multiplier if tasks_limit else self.config.timeout
            attempt = Attempt(session, instruction, time_limit)
            play = partial(self._run_command, attempt, model)
            try:
                result = await self.result_of(play, partial(self._score, attempt), row, model, mode)
            except MeshError as error:
                raise _with_output(error, attempt) from error.__cause__
        finally:
            session.end()
        assert attempt.exit
        result.fields.update(exit_code=attempt.exit.exit_code, command_output=attempt.exit.output)
        if attempt.timed_out:
            result.fields["termination"] = "time_limit"
        return result

    async def _run_command(self, attempt: Attempt, model: ModelClient) -> AgentOutcome:
        session = attempt.session
        environment = self.mesh.replica_for(session.resources.key, session.rollout)
        base_url = await model.base_url(towards=urlsplit(environment.url or "").hostname)
        order = HarnessOrder(
            command=self.config.command,
            variables=self.config.env,
            instruction=attempt.instruction,
            model_url=base_url.removesuffix("/v1"),
        )
        with alongside(session.run_harness(order)) as [running]:
            try:
                attempt.exit = await model.within(attempt.time_limit, asyncio.shield(running))
            except TimeoutError:
                await session.stop_harness()
                attempt.exit = await running
                attempt.timed_out = attempt.exit.exit_code is None
        if attempt.exit.fault:
            raise attempt.exit.fault.as_error()
        return AgentOutcome()

    async def _score(self, attempt: Attempt, played: Json, *, may_redo: bool) -> Json:
        # A trace has shown this by now, but a caller that brings its own model gives none.
        if not (attempt.exit and attempt.exit.replies):
            raise MeshError(ErrorType.MODEL_NOT_CALLED, "the command never got a reply from the model")
        attempt.is_being_scored = True
        return await attempt.session.score(played, may_redo=False)


def _instruction_of(params: Json) -> str:
    """A harness writes its own prompts, so it gets the texts of the row's messages as one."""
    texts = [params.get("instructions") or ""]
    for item in as_items(params["input"]):
        content = item.get("content")
        is_text = isinstance(content, str) or all(part.get("type") in _TEXT_PARTS for part in content or ())
        if item.get("role") not in ("system", "developer", "user") or not is_text:
            message = "a command takes its task as text, but this row's prompt has images, files or turns of the model"
            raise MeshError(ErrorType.INVALID_TASK, message)
        texts.append(text_of(content))
    return "\n\n".join(filter(None, texts))


def _with_output(error: MeshError, attempt: Attempt) -> MeshError:
    """The same failure, with how the command ended and the last that it printed."""
    if attempt.exit is None or attempt.is_being_scored:
        return error
    if attempt.timed_out:
        ending = f"was stopped after {attempt.time_limit:g} s"
    elif attempt.exit.exit_code is None:
        ending = "was stopped"
    else:
        ending = f"exited with status {attempt.exit.exit_code}"
    tail = attempt.exit.output.strip()[-_TAIL_CHARACTERS:]
    failure = with_progress(error)
    failure.message += f". The command {ending}, " + (f"and its output ends: {tail}" if tail else "without output")
    return failure
