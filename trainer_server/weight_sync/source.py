"""The learner's weights, as the event loop reaches them."""

from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

from ng_core.protocol.error_types import ErrorType
from ng_core.protocol.errors import MeshError
from ng_core.protocol.weights import HostMemory, SharedTensors
from trainer_server.backends.base import Form, Learner, RemoteLearner
from trainer_server.collocation import Collocation


class WeightSource:
    """After each export the trainer makes room, because the push that follows wakes the sampler."""

    def __init__(self, learner: Learner, in_worker: Callable[..., Awaitable[Any]], collocation: Collocation) -> None:
        self._learner = learner
        self._in_worker = in_worker
        self._collocation = collocation
        self._invitation: SharedTensors | None = None

    async def write(self, folder: Path, form: Form) -> None:
        await self._in_worker(self._learner.write, folder, form)
        await self.make_room()

    async def share(self, form: Form, *, on_gpu: bool) -> None:
        self._invitation = None
        await self._in_worker(self._learner.share, form, on_gpu)
        await self.make_room()

    async def reference(self) -> str:
        assert isinstance(self._learner, RemoteLearner)
        return str(await self._in_worker(self._learner.reference))

    async def invitation(self) -> SharedTensors:
        """One to the host's memory is kept, so that a restarted sampler need not wait for an update to end."""
        if self._invitation:
            return self._invitation
        reply = await self._in_worker(self._learner.invitation_to_read)
        if "error" in reply:
            raise MeshError(ErrorType.WEIGHTS_NOT_FOUND, f"the GPU's memory can't be shared: {reply['error']}")
        invitation = SharedTensors.model_validate(reply)
        if isinstance(invitation.block, HostMemory):
            self._invitation = invitation
        return invitation

    async def make_room(self) -> None:
        if self._collocation.takes_turns:
            await self._in_worker(self._learner.offload, not self._collocation.needs_all_memory)
