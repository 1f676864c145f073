"""Users' reports on completions, in place of a pool of rollouts. Each is a group of one episode."""

import asyncio
import sqlite3
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, Field, model_validator

from ng_core.jsontext import Json, dumps
from ng_core.protocol.episode import Episode, Trace, Trajectory, claim
from ng_core.protocol.error_types import ErrorType
from ng_core.protocol.errors import MeshError, UsageError
from ng_core.protocol.feedback import CompletionName, KeptCompletion, choice_needed
from trainer_server.config import TrainerConfig
from trainer_server.data.mixer import GroupId
from trainer_server.data.pool import Batch
from trainer_server.data.report_log import ReportLog
from trainer_server.data.rollouts import Outcome
from trainer_server.data.trainable import untrainable_reply
from trainer_server.weight_sync.sync import WeightSync

if TYPE_CHECKING:
    from ng_core.client.mesh import Mesh

Result = TypeVar("Result")
_SOURCE = "feedback"


class FeedbackReport(CompletionName):
    """A completion, and whether it was `accepted` or its `reward`. Other fields are ignored."""

    accepted: bool | None = None
    # Bounded, so that no sum of squares overflows.
    reward: Annotated[float, Field(ge=-1e6, le=1e6, strict=True)] | None = None

    @model_validator(mode="after")
    def _says_something(self) -> "FeedbackReport":
        if self.accepted is None and self.reward is None:
            raise ValueError("give 'accepted', or a 'reward'")
        return self


class FeedbackReceipt(BaseModel, defer_build=True):
    """For a duplicate, `reward` is that of the first report, which stands."""

    status: Literal["submitted", "duplicate"]
    id: str
    choice: int
    reward: float


class FeedbackPool:
    """A step takes the oldest unused reports, so a resumed run learns from the same ones in the same order."""

    running = 0

    def __init__(self, config: TrainerConfig, mesh: "Mesh", sync: WeightSync, state: Json | None) -> None:
        self._mesh = mesh
        self._sync = sync
        self._policy = config.model_server.name
        self._size = config.step_groups
        self._used: int = state["last_report"] if state else 0
        self._log = ReportLog(config.folder / "feedback.sqlite", self._used)
        self._disk = ThreadPoolExecutor(1, "reports")
        self._arrived = asyncio.Event()
        self.waiting: int = self._log.unused_at_start

    async def take(self, report: FeedbackReport) -> FeedbackReceipt:
        """Return only once the report and its tokens are on the disk. From then on the model server may forget them."""
        stored = await self._on_disk(self._log.get, report.id, report.choice or 0) if report.id else None
        if report.id and stored and report.choice is None and stored.get("choices", 1) > 1:
            raise choice_needed(report.id, stored["choices"])
        is_new = False
        if not stored:
            kept = await self._find(report)
            # A report has no group whose samples a seed could make alike.
            if problem := untrainable_reply(kept.exchange.model_copy(update={"seed": None})):
                raise MeshError(ErrorType.UNTRAINABLE, f"this completion can't be learnt from: {problem}")
            reward = float(bool(report.accepted)) if report.reward is None else report.reward
            new = kept.model_dump() | {"accepted": report.accepted, "reward": reward}
            # A caller that hangs up must not leave a report on the disk that is not counted as waiting.
            is_new, stored = await asyncio.shield(self._add(kept.exchange.response_id, kept.exchange.choice, new))
        return FeedbackReceipt(
            status="submitted" if is_new else "duplicate",
            id=stored["exchange"]["response_id"],
            choice=stored["exchange"]["choice"],
            reward=stored["reward"],
        )

    async def next_batch(self, steps_left: int) -> Batch:
        while True:
            self._arrived.clear()
            if self.waiting >= self._size:
                break
            await self._arrived.wait()
        reports = await self._on_disk(self._log.after, self._used, self._size)
        ours = (await self._sync.policy()).model_name
        if other := next((r["model_name"] for r in reports.values() if r["model_name"] != ours), None):
            raise UsageError(f"{self._log.path} has tokens of '{other}', not of '{ours}'; move that file away")
        groups = {GroupId(number, _SOURCE): _outcome(number, report) for number, report in reports.items()}
        return Batch(groups, list(groups.values()))

    def release(self, *group_ids: GroupId) -> None:
        self._used = max(group_ids).number
        self.waiting = self.waiting - len(group_ids)

    def state(self) -> Json:
        return {"last_report": self._used}

    def close(self) -> None:
        """Reports are still taken after the last step, for a run that is resumed or extended."""

    async def _find(self, name: CompletionName) -> KeptCompletion:
        body = dumps(name.model_dump(include=set(CompletionName.model_fields)))
        refusals = []
        for replica in range(len(self._mesh.book[self._policy])):
            try:
                found = await self._mesh.call_json(self._policy, "/kept_completion", body, replica=replica)
                return KeptCompletion.model_validate(found)
            except MeshError as error:
                if error.type not in (ErrorType.INVALID_REQUEST, ErrorType.UNKNOWN_COMPLETION):
                    raise
                refusals.append(error)
        # The replica that has the completion says the most. The mistake is our caller's, so it keeps its status.
        refusal = min(refusals, key=lambda error: error.status)
        raise MeshError(refusal.type, refusal.message, status=refusal.status)

    async def _add(self, id: str, choice: int, report: Json) -> tuple[bool, Json]:
        if not await self._on_disk(self._log.add, id, choice, report):
            return False, await self._on_disk(self._log.get, id, choice) or report
        self.waiting += 1
        self._arrived.set()
        return True, report

    async def _on_disk(self, function: Callable[..., Result], *arguments: Any) -> Result:
        try:
            return await asyncio.get_running_loop().run_in_executor(self._disk, function, *arguments)
        except sqlite3.Error as error:
            raise MeshError(ErrorType.STORAGE_FAILED, f"{self._log.path}: {error}") from None


def _outcome(number: int, report: Json) -> Outcome:
    kept = KeptCompletion.model_validate(report)
    [tokens] = claim(Trace(has_tokens=True, exchanges=[kept.exchange]), [None])
    episode = Episode(trajectories=[Trajectory(role="policy", reward=report["reward"], payload=tokens)])
    message = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": kept.completion}]}
    row = {
        "responses_create_params": {"input": kept.prompt},
        "response": {"id": kept.exchange.response_id, "output": [message]},
        "reward": report["reward"],
        "metrics": {} if report["accepted"] is None else {"acceptance_rate": float(report["accepted"])},
        "episode": episode.model_dump(),
    }
    return Outcome(None, [row | {"source": _SOURCE, "_ng_task_index": number, "_ng_rollout_index": 0}], [episode])
