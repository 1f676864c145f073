"""An episode of reset and step, in the terms of the conversation loop."""

from agent_servers.clients.resources import SessionClient
from agent_servers.transcript import Transcript
from ng_core.jsontext import Json, loads
from ng_core.protocol.conversation import EnvironmentTurn
from ng_core.protocol.stepping import RESET_PATH, STEP_PATH


class StepTranscript(Transcript):
    """Each reply goes to the environment whole, with its calls, and also if a limit has cut it."""

    last_reply: Json

    @property
    def cut_short(self) -> None:
        return None

    @property
    def why_last_reply_was_cut(self) -> str | None:
        return super().cut_short

    def add_turn(self, reply: Json) -> list[Json]:
        super().add_turn(reply)
        self.last_reply = reply
        return []


class StepSession(SessionClient):
    async def reset(self) -> EnvironmentTurn:
        try:
            return EnvironmentTurn.model_validate(loads(await self._post(RESET_PATH, {"task": self.row})))
        finally:
            self.resources.live.add(self)

    async def step(self, reply: Json) -> EnvironmentTurn:
        return EnvironmentTurn.model_validate(loads(await self._post(STEP_PATH, {"response": reply})))


class Stepper:
    """The model's counterpart. The loop finds no calls to run, so it asks for a turn after every reply."""

    has_ended = False

    def __init__(self, session: StepSession, transcript: StepTranscript) -> None:
        self._session = session
        self._transcript = transcript

    def count_turn(self) -> None:
        """The server counts its own steps."""

    async def call_tool(self, name: str, arguments: Json) -> str:
        raise AssertionError("a step's transcript hands out no calls")

    async def user_turn(self, transcript: Transcript) -> EnvironmentTurn:
        return await self._session.step(self._transcript.last_reply)
