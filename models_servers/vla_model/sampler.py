"""The model behind `/act`. It takes the observations of all waiting rollouts in one pass."""

import asyncio
import secrets
from dataclasses import dataclass
from pathlib import Path

import numpy
import torch

from models_servers.acting import checked_observation, instruction_in, require_finite
from models_servers.tokens.engine import TakesWeights, Weights
from ng_core.jsontext import Json
from ng_core.modeling.devices import choose_device, gpu_uuid
from ng_core.modeling.vla.blueprint import VlaBlueprint
from ng_core.modeling.vla.loading import Trained, load_policy, load_trained, load_with_trained
from ng_core.modeling.vla.policy import VlaPolicy
from ng_core.modeling.weight_files import shapes_in
from ng_core.protocol.arrays import Arrays
from ng_core.protocol.error_types import ErrorType
from ng_core.protocol.errors import MeshError, UsageError, bad_request
from ng_core.protocol.weights import Abilities


@dataclass(frozen=True)
class _Request:
    observation: Arrays
    instruction: str
    seed: int
    greedy: bool
    reply: "asyncio.Future[Arrays]"

    @property
    def size(self) -> int:
        return len(self.observation["state"])


class Sampler(TakesWeights):
    def __init__(
        self,
        blueprint: VlaBlueprint,
        *,
        weights: Path | None,
        device: str,
        dtype: str,
        max_batch_size: int,
        threads: int | None,
    ) -> None:
        if threads:
            torch.set_num_threads(threads)
        device, dtype = choose_device(device, dtype)
        self._device = torch.device(device)
        self._abilities = Abilities.model_validate({"dtype": dtype})
        if self._device.type == "cuda":
            self._abilities.gpus = [gpu_uuid(self._device)]
        self._blueprint = blueprint
        self._dtype = getattr(torch, dtype)
        self._max_batch_size = max_batch_size
        # The description and names of the trained tensors that lie on top of the model's own.
        self._trained: tuple[Trained, set[str]] | None = None
        self._has_own_weights = weights is not None
        try:
            policy = (
                load_with_trained(blueprint, self._dtype, weights) if weights else load_policy(blueprint, self._dtype)
            )
        except ValueError as error:
            raise UsageError(f"weights: {error}") from None
        self._policy: VlaPolicy = policy.to(self._device)
        self._version = 0
        self._waiting: list[_Request] = []
        self._is_asleep = False
        self._changed = asyncio.Event()
        # Held for a pass, and while the weights change or move.
        self._lock = asyncio.Lock()

    def described(self) -> Json:
        sizes = {"horizon": self._policy.horizon, "state_size": self._policy.inputs.state_size}
        return self._blueprint.model_copy(update=sizes).model_dump()

    def abilities(self) -> Abilities:
        return self._abilities

    async def act(self, arrays: Arrays, seed: int | None, greedy: bool) -> Arrays:
        if self.missing:
            raise self.missing.with_traceback(None)
        # A request that would fail its pass must not take others with it.
        observation = checked_observation(arrays, self._blueprint.spaces)
        if not numpy.isfinite(observation["state"]).all():
            raise bad_request("'state' holds numbers that are not finite")
        instruction = instruction_in(arrays)
        if problem := self._policy.instruction_problem(instruction):
            raise bad_request(problem)
        if seed is None:
            # A flow starts from noise even when it does not explore.
            seed = 0 if greedy else secrets.randbits(63)
        request = _Request(observation, instruction, seed, greedy, asyncio.get_running_loop().create_future())
        self._waiting.append(request)
        self._changed.set()
        reply = await request.reply
        require_finite(reply, observation)
        return reply

    async def serve_forever(self) -> None:
        while True:
            await self._changed.wait()
            self._changed.clear()
            async with self._lock:
                if batch := self._next_batch():
                    await self._answer(batch)
                    self._changed.set()

    async def load(self, weights: Weights) -> None:
        async with self._lock:
            try:
                await asyncio.to_thread(self._switch_to, Path(weights.folder or ""))
            except (ValueError, UsageError) as error:
                raise MeshError(ErrorType.BAD_WEIGHTS, f"{error}. The old weights go on serving") from None
            self._version = weights.version
            self.missing = None
            self._is_asleep = False
            self._changed.set()

    async def sleep(self) -> None:
        async with self._lock:
            self._is_asleep = True
            await asyncio.to_thread(self._policy.cpu)
            torch.cuda.empty_cache()

    def _next_batch(self) -> list[_Request]:
        waiting = [request for request in self._waiting if not request.reply.cancelled()]
        batch: list[_Request] = []
        for request in [] if self._is_asleep else waiting:
            fits = sum(other.size for other in batch) + request.size <= self._max_batch_size
            if not batch or (fits and request.greedy == batch[0].greedy):
                batch.append(request)
        self._waiting = [request for request in waiting if all(request is not taken for taken in batch)]
        return batch

    async def _answer(self, batch: list[_Request]) -> None:
        try:
            outputs = await asyncio.to_thread(self._compute, batch)
        except Exception as error:
            failure = MeshError(ErrorType.POLICY_ERROR, f"the model failed: {type(error).__name__}: {error}")
            for request in batch:
                if not request.reply.cancelled():
                    request.reply.set_exception(failure)
            return
        start = 0
        for request in batch:
            own = {name: array[start : start + request.size] for name, array in outputs.items()}
            start += request.size
            if not request.reply.cancelled():
                request.reply.set_result(own | {"version": numpy.array([self._version])})

    @torch.inference_mode()
    def _compute(self, batch: list[_Request]) -> Arrays:
        policy = self._policy
        table = _joined([request.observation for request in batch])
        instructions = [request.instruction for request in batch for _ in range(request.size)]
        draws = [policy.draw(request.size, torch.Generator().manual_seed(request.seed)) for request in batch]
        chance = {name: torch.cat([draw[name] for draw in draws]).to(self._device) for name in draws[0]}
        outputs = []
        for start in range(0, len(instructions), self._max_batch_size):
            rows = slice(start, start + self._max_batch_size)
            seen = policy.inputs.select(table, rows, instructions[rows])
            chosen = policy.act(seen, {name: tensor[rows] for name, tensor in chance.items()}, not batch[0].greedy)
            outputs.append({name: tensor.numpy(force=True) for name, tensor in chosen.items()})
        return _joined(outputs)

    def _switch_to(self, folder: Path) -> None:
        trained = (Trained.read(folder, self._blueprint.family), set(shapes_in(folder)))
        is_untouched = self._trained is None and not self._has_own_weights
        if trained == self._trained or (is_untouched and not trained[0].lora):
            load_trained(self._policy, folder)
        else:
            # What an earlier run trained, and this one does not, must be the model's own again.
            self._policy = load_with_trained(self._blueprint, self._dtype, folder)
        self._trained = trained
        self._policy.to(self._device)


def _joined(parts: list[Arrays]) -> Arrays:
    return parts[0] if len(parts) == 1 else {name: numpy.concatenate([p[name] for p in parts]) for name in parts[0]}
