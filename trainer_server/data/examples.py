"""Supervised data in place of a pool of rollouts. A chat is a group of one episode, and a preference pair of two."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Callable
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING

from ng_core.background import together
from ng_core.client.retry import retrying
from ng_core.datasets.chats import read_chat, read_pair
from ng_core.datasets.options import DatasetOptions
from ng_core.datasets.reader import picture_folder, read_rows
from ng_core.fingerprint import Fingerprint
from ng_core.jsontext import Json, dumps
from ng_core.protocol.episode import Episode, Tokens, Trajectory
from ng_core.protocol.error_types import ErrorType
from ng_core.protocol.errors import MeshError, UsageError
from ng_core.server.base import Context
from trainer_server.data.config import DataConfig
from trainer_server.data.mixer import GroupId
from trainer_server.data.pool import Batch
from trainer_server.data.rollouts import Outcome
from trainer_server.data.rows import Epochs, Rows, readable

if TYPE_CHECKING:
    from ng_core.client.mesh import Mesh

_SOURCE = "examples"
# Those of a chat or of a pair's chosen reply, and of its rejected one. They become the advantages.
_REWARDS = (1, -1)
# The share of examples that are left out is taken over this many.
_WINDOW = 128
# It takes an error, the outcome to count it in, and where it happened.
NoteFailure = Callable[[MeshError, Outcome, Json], None]


class Examples:
    """The trainer's datasets, read as chats or as preference pairs."""

    def __init__(self, config: DataConfig, context: Context) -> None:
        self._config = config
        self._context = context
        self.train = self._read(str(config.train_fpath), config, None)
        self.validation = Rows(iter(()))
        if config.validation_fpath or config.validation_split:
            options = config.model_copy(update={"dataset_split": config.validation_split})
            self.validation = self._read(
                str(config.validation_fpath or config.train_fpath), options, config.validation_limit
            )

    def fingerprint(self) -> Fingerprint:
        values = {"data": f"{len(self.train)} rows with the digest {self.train.digest}"}
        return Fingerprint(values=values, chosen=values)

    def _read(self, file: str, options: DatasetOptions, limit: int | None) -> Rows:
        read_row = partial(read_pair if self._config.loss == "dpo" else read_chat, folder=picture_folder(file))
        limits: Json = {"max_row_bytes": self._context.max_body_bytes, "max_nesting": self._context.max_nesting}
        rows = readable(read_rows(file, options, read_row=read_row, **limits), file, self._config.max_failure_rate, [])
        return Rows(islice((row | {"line": line} for line, row in rows), limit))


class ExamplePool:
    """The policy's model server turns the chats into tokens, those of the next step while this one is learnt from."""

    running = 0

    def __init__(
        self, config: DataConfig, examples: Examples, mesh: "Mesh", note_failure: NoteFailure, state: Json | None
    ) -> None:
        self._config = config
        self._examples = examples
        self._mesh = mesh
        self._note_failure = note_failure
        self._size = min(config.batch_size, len(examples.train))
        self._epochs = Epochs(len(examples.train), f"{config.seed} {_SOURCE}")
        # A branch on other rows starts at their beginning.
        self._used: int = state["examples"] if state and state.get("digest") == examples.train.digest else 0
        self._drawn = self._used
        self._ahead: asyncio.Task[list[list[Episode] | MeshError]] | None = None
        self._recent = deque[MeshError | None](maxlen=_WINDOW)

    async def next_batch(self, steps_left: int) -> Batch:
        batch = Batch()
        while not batch.groups:
            results = await (self._ahead or self._transcribe_next())
            self._ahead = None
            for draw, result in enumerate(results, self._drawn):
                row = self._examples.train[self._epochs.row_of(draw)]
                batch.seen.append(outcome := self._outcome(result, row, draw))
                self._recent.append(result if isinstance(result, MeshError) else None)
                if outcome.episodes:
                    batch.groups[GroupId(draw, _SOURCE)] = outcome
            self._drawn += self._size
            # Until the window is full, a few bad rows at the start do not speak for the rest.
            self._require_enough(list(self._recent), max(len(self._recent), min(_WINDOW, len(self._examples.train))))
        if steps_left > 1:
            self._ahead = asyncio.create_task(self._transcribe_next())
        batch.epoch = self._drawn / len(self._examples.train)
        return batch

    async def held_out(self) -> AsyncIterator[list[Outcome]]:
        """Yield the validation examples, a batch at a time."""
        rows = self._examples.validation
        errors: list[MeshError | None] = []
        for start in range(0, len(rows), self._config.batch_size):
            some = [rows[at] for at in range(start, min(start + self._config.batch_size, len(rows)))]
            results = await together(map(self._transcribe, some))
            errors += [result for result in results if isinstance(result, MeshError)]
            self._require_enough(errors, len(rows))
            yield [self._outcome(result, row, None) for result, row in zip(results, some, strict=True)]

    def release(self, *group_ids: GroupId) -> None:
        self._used = self._drawn

    def state(self) -> Json:
        return {"examples": self._used, "digest": self._examples.train.digest}

    def close(self) -> None:
        if self._ahead and not self._ahead.cancel() and not self._ahead.cancelled():
            self._ahead.exception()  # No step will need it.

    async def _transcribe_next(self) -> list[list[Episode] | MeshError]:
        draws = range(self._drawn, self._drawn + self._size)
        return await together(self._transcribe(self._examples.train[self._epochs.row_of(draw)]) for draw in draws)

    async def _transcribe(self, row: Json) -> list[Episode] | MeshError:
        """Return the error if the fault is the row's own."""
        try:
            payloads = [await self._tokens_of(transcript) for transcript in row["transcripts"]]
        except MeshError as error:
            if error.type not in (ErrorType.INVALID_REQUEST, ErrorType.CONTEXT_LENGTH_EXCEEDED):
                raise
            return MeshError(error.type, f"line {row['line']}: {error.message}", server=error.server)
        pairs = zip(payloads, _REWARDS, strict=False)
        return [Episode(trajectories=[Trajectory(role="policy", reward=r, payload=tokens)]) for tokens, r in pairs]

    async def _tokens_of(self, transcript: Json) -> Tokens:
        config = self._config
        body = dumps(transcript | {"max_sequence_tokens": config.max_sequence_tokens})
        key = config.model_server.name
        return Tokens.model_validate(
            await retrying(lambda: self._mesh.call_json(key, "/transcribe", body), config.max_attempts)
        )

    def _outcome(self, result: list[Episode] | MeshError, row: Json, draw: int | None) -> Outcome:
        if not isinstance(result, MeshError):
            return Outcome(None, episodes=result, draw=draw)
        outcome = Outcome(None, draw=draw)
        self._note_failure(result, outcome, {"source": _SOURCE, "line": row["line"], "validation": draw is None})
        return outcome

    def _require_enough(self, recent: list[MeshError | None], out_of: int) -> None:
        errors = [error for error in recent if error]
        if len(errors) > self._config.max_failure_rate * out_of:
            rate = f"{len(errors)} of {out_of} examples can't be learnt from"
            raise UsageError(
                f"{rate}, above max_failure_rate ({self._config.max_failure_rate:g}). One: {errors[0].message}"
            )
