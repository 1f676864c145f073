"""The copies of its weights that a run has Tinker keep: making them, and deleting those that it no longer needs."""

import concurrent.futures
import logging
import secrets
import time
from pathlib import Path

import tinker

from ng_core.interop.tinker.saved import RECORD, AdapterShape, SavedWeights
from ng_core.interop.tinker.service import Service
from trainer_server.backends.tinker.remote_model import RemoteModel
from trainer_server.config import TrainerConfig
from trainer_server.storage.remote import Disposable

logger = logging.getLogger(__name__)
# For the sampler's copies of a run that never comes back to delete them.
_SAMPLER_TTL = 7 * 24 * 3600
_SECONDS_TO_DELETE = 60


class RemoteStorage:
    def __init__(self, service: Service, model: RemoteModel, adapter: AdapterShape, config: TrainerConfig) -> None:
        self._service = service
        self._model = model
        self._adapter = adapter
        self._checkpoint_ttl = config.tinker.checkpoint_ttl
        self._disposable = Disposable(config.folder)
        # In an asynchronous run, a reply may still be sampled from weights that have been replaced.
        self._grace_seconds = config.tinker.timeout if config.max_staleness else 0
        # The sampler's copies that may be in use, oldest first, with the time at which each was made.
        self._in_use: list[tuple[str, float]] = []
        self._deleting: dict[SavedWeights, list[concurrent.futures.Future[None]]] = {}

    def save_for_sampler(self) -> str:
        saved = self._save("sampler", _SAMPLER_TTL, owner=self._disposable.owner)
        self._disposable.add(saved)
        # Each copy so far has been pushed, and so has replaced the one before it.
        while len(self._in_use) > 1 and self._in_use[1][1] + self._grace_seconds <= time.monotonic():
            self._in_use.pop(0)
        self._in_use.append((saved.name, time.monotonic()))
        self._begin_deleting()
        return saved.sampler_weights

    def save_checkpoint(self, folder: Path) -> None:
        """It has weights for a sampler too, so that the best one can be evaluated."""
        saved = self._save("checkpoint", self._checkpoint_ttl, owner=self._disposable.owner)
        state = self._model.save_state(saved.name, self._checkpoint_ttl)
        (folder / RECORD).write_bytes(saved.model_copy(update={"state": state}).to_bytes())
        self._begin_deleting()

    def save_final(self, folder: Path) -> None:
        """No run deletes these, because their path may be in use anywhere by then."""
        saved = self._save("final", None, owner=None)
        (folder / RECORD).write_bytes(saved.to_bytes())
        logger.info("Tinker keeps the final weights as %s", saved.sampler_weights)
        del self._in_use[:-1]
        self._begin_deleting()
        concurrent.futures.wait([one for some in self._deleting.values() for one in some], _SECONDS_TO_DELETE)
        self._note_deleted()

    def _save(self, kind: str, ttl: int | None, owner: str | None) -> SavedWeights:
        name = f"{kind}-{secrets.token_hex(6)}"
        return SavedWeights(
            base_url=self._service.base_url,
            adapter=self._adapter,
            sampler_weights=self._model.save_for_sampler(name, ttl),
            training_run=self._model.id,
            name=name,
            owner=owner,
        )

    def _begin_deleting(self) -> None:
        """Training does not wait for it. What fails is tried again by the run's next process."""
        self._note_deleted()
        in_use = {name for name, _ in self._in_use}
        for saved in self._disposable.entries():
            if saved.base_url == self._service.base_url and saved.name not in in_use and saved not in self._deleting:
                kinds = ["sampler_weights", "weights"] if saved.state else ["sampler_weights"]
                delete = self._service.rest.delete_checkpoint
                self._deleting[saved] = [delete(saved.training_run, f"{kind}/{saved.name}").future() for kind in kinds]

    def _note_deleted(self) -> None:
        for saved, calls in list(self._deleting.items()):
            if not (calls and all(call.done() for call in calls)):
                continue
            errors = [error for call in calls if (error := call.exception())]
            if failure := next((error for error in errors if not isinstance(error, tinker.NotFoundError)), None):
                logger.warning("Tinker did not delete %s: %s", saved.state or saved.sampler_weights, failure)
                self._deleting[saved] = []
            else:
                self._disposable.remove(saved)
                del self._deleting[saved]
