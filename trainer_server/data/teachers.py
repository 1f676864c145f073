"""The teachers of on-policy distillation: model servers that score the tokens which the policy has sampled."""

from typing import TYPE_CHECKING

from ng_core.client.retry import retrying
from ng_core.jsontext import dumps
from ng_core.protocol.episode import Episode, Sequence
from ng_core.protocol.error_types import ErrorType
from ng_core.protocol.errors import MeshError, UsageError
from ng_core.protocol.transcripts import Vocabulary
from trainer_server.data.config import DataConfig

if TYPE_CHECKING:
    from ng_core.client.mesh import Mesh


class Teachers:
    def __init__(self, config: DataConfig, mesh: "Mesh") -> None:
        self._config = config
        self._mesh = mesh
        self._calls = 0

    async def require_same_vocabulary(self) -> None:
        config = self._config
        policy = config.model_server.name
        for key in {teacher.name for name in config.sources if (teacher := config.source(name).teacher)}:
            theirs = await self._vocabulary_of(key)
            ours = await self._vocabulary_of(policy)
            if theirs != ours:
                sizes = f"{theirs.size} and {ours.size} tokens"
                raise UsageError(
                    f"teacher: '{key}' has another vocabulary than '{policy}' ({sizes}), so it can't score that "
                    "one's tokens. Choose a teacher with the same tokenizer, or train on its replies with `loss: sft`"
                )

    async def score(self, episode: Episode, key: str) -> None:
        for trajectory in episode.trajectories:
            for sequence in trajectory.sequences:
                if sequence.turns:
                    sequence.teacher_logprobs = await self._logprobs(sequence, key)

    async def _logprobs(self, sequence: Sequence, key: str) -> list[float]:
        pictures = sequence.model_dump(include={"pictures"})
        body = dumps({"prompt": sequence.ids, "echo": True, "logprobs": 0, "max_tokens": 0, **pictures})
        self._calls += 1
        replica = self._calls % len(self._mesh.book[key])
        try:
            reply = await retrying(
                lambda: self._mesh.call_json(key, "/v1/completions", body, replica=replica), self._config.max_attempts
            )
        except MeshError as error:
            if error.type != ErrorType.CONTEXT_LENGTH_EXCEEDED:
                raise
            # As a prompt that is too long, this rollout alone would be left out, and its group would be skewed.
            message = f"the teacher can't read the whole episode: {error.message}. Set max_sequence_tokens below that"
            raise MeshError(ErrorType.BAD_REPLY, message, server=key) from None
        _, *logprobs = reply["choices"][0]["logprobs"]["token_logprobs"]
        if len(logprobs) != len(sequence.ids) - 1 or None in logprobs:
            raise MeshError(ErrorType.BAD_REPLY, "the teacher gave no finite log-prob for some token", server=key)
        return [0.0, *logprobs]

    async def _vocabulary_of(self, key: str) -> Vocabulary:
        try:
            reply = await retrying(lambda: self._mesh.call_json(key, "/vocabulary"), self._config.max_attempts)
        except MeshError as error:
            if error.status != 404:
                raise
            raise UsageError(f"teacher: '{key}' does not work on token ids, so it can't score any") from None
        return Vocabulary.model_validate(reply)
