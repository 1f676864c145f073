"""Where a run starts: at the model's own weights, at its last checkpoint, or as a branch at another run's."""

import secrets
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path

from ng_core.fingerprint import Fingerprint
from ng_core.jsontext import Json
from ng_core.protocol.errors import UsageError
from trainer_server.config import TrainerConfig
from trainer_server.data.mixer import remixed
from trainer_server.storage.checkpoints import ELSEWHERE, Checkpointer, checkpoints_in, resumable_state
from trainer_server.storage.remote import require_backend_of
from trainer_server.storage.saved_model import SavedModel


@dataclass(frozen=True)
class Start:
    # What the run stores of its own.
    fingerprint: Json
    step: int = 0
    # In the data.
    position: Json | None = None
    # Weights & Biases and branches know the run by this.
    id: str = field(default_factory=lambda: secrets.token_hex(11))
    is_resumed: bool = False
    # For a branch: the `path` and `step` of the checkpoint that it began at, and the `id` of that run.
    parent: Json | None = None

    @property
    def first_step(self) -> int:
        """This is where the run first began, however often it has been resumed since."""
        return int(self.parent["step"]) if self.parent else 0

    def verified_checkpoint(self, checkpointer: Checkpointer) -> Path | None:
        """Return the checkpoint to load, after reading all of it."""
        if self.is_resumed:
            return checkpointer.verified_checkpoint()
        if not self.parent:
            return None
        path = Path(self.parent["path"])
        if damage := SavedModel(path).damage():
            raise UsageError(f"from_checkpoint: {path} is damaged: {damage}")
        return path


def find_start(config: TrainerConfig, checkpointer: Checkpointer, fingerprint: Fingerprint, *, afresh: bool) -> Start:
    named = Path(config.from_checkpoint).expanduser() if config.from_checkpoint else None
    if named and (checkpointer.would_replace(named) or named.resolve() == config.folder.resolve()):
        raise UsageError(f"from_checkpoint: a branch needs another folder than its parent's; {ELSEWHERE}")
    newest = [] if afresh else checkpointer.checkpoints()[-1:]
    if newest and resumable_state(newest[0]):
        require_backend_of(newest[0], config.backend)
    state = None if afresh else checkpointer.saved_state(fingerprint)
    if not state:
        return _branch(named, config, fingerprint) if named else Start(fingerprint.after({}))
    if state["step"] > config.max_steps:
        raise UsageError(f"max_steps is {config.max_steps}, but {config.folder} is already at step {state['step']}")
    parent = state.get("parent")
    if named and not _may_be(parent, named):
        fix = f"Pass +overwrite=true to discard it, or {ELSEWHERE}"
        raise UsageError(f"{config.folder} holds a run that did not begin at {named}. {fix}")
    own = fingerprint.after(state["fingerprint"])
    return Start(own, state["step"], state["data"], state["id"], is_resumed=True, parent=parent)


def _may_be(parent: Json | None, named: Path) -> bool:
    """A branch with a checkpoint of its own no longer needs its parent, which may have gone on or been deleted."""
    if not parent:
        return False
    if newest := checkpoints_in(named)[-1:]:
        state = resumable_state(newest[0])
        return not state or state["id"] == parent["id"]
    state = resumable_state(named)
    return not state or (state["id"] == parent["id"] and (state["step"] == parent["step"] or named.is_symlink()))


def _branch(named: Path, config: TrainerConfig, fingerprint: Fingerprint) -> Start:
    path = (checkpoints_in(named) or [named])[-1].resolve()
    state = resumable_state(path)
    if not state:
        raise UsageError(f"from_checkpoint: {_why_not(named)}")
    require_backend_of(path, config.backend)
    step = state["step"]
    if step >= config.max_steps and not config.check:
        problem = f"max_steps is {config.max_steps}, but {named} is at step {step}"
        raise UsageError(f"{problem}. A branch goes on from that step, so raise max_steps")
    own = fingerprint.after({})
    position = state["data"]
    if not config.is_supervised:
        position = _position(position, state["fingerprint"], own, config.sources)
    return Start(own, step, position, parent={"path": str(path), "id": state["id"], "step": step})


def _why_not(named: Path) -> str:
    if not named.exists():
        there = ", ".join(path.name for path in checkpoints_in(named.parent.parent))
        return f"{named} does not exist" + (f"; that run has {there}" if there else "")
    fix = "Name one of a run's checkpoints/step_N, or to start from weights alone, set the policy's model_name"
    return f"{named} is no checkpoint with an optimizer and a position in the data. {fix}"


def _position(position: Json, parents: Json, own: Json, sources: Collection[str]) -> Json | None:
    """A source whose rows have changed starts at their beginning. The last two dicts are stored fingerprints."""
    if not sources or "drawn" not in position:
        # One of the two does not draw tasks. Users' reports stay in the parent's folder.
        return None

    def is_same(source: str, name: str) -> bool:
        key = f"sources.{source}.{name}"
        return bool(parents.get(key) == own[key])

    kept = {source for source in sources if is_same(source, "data")}
    is_mixed_alike = kept == set(sources) == set(position["drawn"]) and all(is_same(s, "weight") for s in kept)
    if is_mixed_alike:
        return position
    flat = {source: tasks for source, tasks in position.get("flat", {}).items() if source in kept}
    return remixed(position, kept) | {"flat": flat}
