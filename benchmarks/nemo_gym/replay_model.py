"""A model server that gives recorded replies. A request's `user` is the number of its recording."""

import json
from collections import Counter
from pathlib import Path
from typing import ClassVar

from pydantic import Field

from models_servers.server import Caller, ModelConfig, ModelServer
from ng_core.jsontext import Json
from ng_core.protocol.apis.bodies import chat_choice, completion

# For a judge, and for a turn that the recording lacks.
FILLER = "I don't know."


class ReplayConfig(ModelConfig):
    model_name: str = Field(default="replay", description="The name that its replies carry.")
    turns_file: Path = Field(description="JSON with the items of each turn of each recording.")


class ReplayModel(ModelServer):
    config: ReplayConfig
    _turns_taken: ClassVar[Counter[str]] = Counter()

    async def chat(self, request: Json, caller: Caller) -> Json:
        if "user" not in request:
            self.config.turns_file.with_name("judge_was_asked").touch()
        return completion(caller.response_id, self.config.model_name, [chat_choice(0, FILLER, [], False)], 1, 1)

    async def responses(self, request: Json, caller: Caller) -> Json:
        # Through the translation that any model with a chat API needs, so that a row which it refuses fails here too.
        reply = await super().responses(request, caller)
        if "user" not in request:
            return reply
        turns = json.loads(self.config.turns_file.read_text())[int(request["user"])]
        turn = self._turns_taken[caller.rollout.id]
        self._turns_taken[caller.rollout.id] += 1
        return reply | {"output": turns[turn]} if turn < len(turns) else reply
