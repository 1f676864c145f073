"""The back end for a vision-language-action model. It learns from a table of transitions, or of demonstrations."""

import math
from pathlib import Path
from typing import Any

import numpy
import torch

from ng_core.jsontext import Json
from ng_core.modeling.devices import choose_device
from ng_core.modeling.shared_tensors import NamedTensors
from ng_core.modeling.vla.blueprint import VlaBlueprint
from ng_core.protocol.arrays import Array
from ng_core.protocol.errors import UsageError
from ng_core.protocol.weights import WeightsReport
from trainer_server.backends.base import Backend, Form, Pass
from trainer_server.backends.common.offloading import Offloaded, takes_little_memory
from trainer_server.backends.common.optimizer_shards import read_state
from trainer_server.backends.torch.optimizer import adamw, make_state, restore, save_state
from trainer_server.backends.torch.vla.lessons import Imitation, Lesson, Reinforcement
from trainer_server.backends.torch.vla.weights import TrainedPolicy
from trainer_server.config import TrainerConfig
from trainer_server.data.demonstrations import DEMONSTRATED
from trainer_server.data.table import MiniBatch
from trainer_server.distributed import sharding
from trainer_server.measures import Quantity, Total, add_totals
from trainer_server.objectives.objective import Objective


class VlaBackend(Backend):
    """Each rank has rows of its own in the table, and so in each mini-batch."""

    def __init__(self, config: TrainerConfig, policy: WeightsReport, checkpoint: Path | None) -> None:
        assert config.vla
        self._config = config
        self._options = config.vla
        if config.threads:
            torch.set_num_threads(config.threads)
        device, dtype = choose_device(config.device, config.dtype)
        self.device = torch.device(device)
        self.dtype = getattr(torch, dtype)
        # All ranks must begin with the same adapter, and then draw noise of their own.
        torch.manual_seed(config.seed % 2**63)
        blueprint = VlaBlueprint.model_validate(policy.blueprint)
        self.weights = TrainedPolicy(blueprint, config.vla.trains, config.lora, self.device, self.dtype, checkpoint)
        torch.manual_seed(config.seed % 2**63 + sharding.rank())
        parameters = self.weights.parameters
        heads = {name: value for name, value in parameters.items() if name.startswith("heads.")}
        self._optimizer = adamw({name: value for name, value in parameters.items() if name not in heads}, config)
        self._optimizer.add_param_group({"params": list(heads.items())})
        make_state(self._optimizer)
        if checkpoint:
            state = read_state(checkpoint)
            self.weights.base_digests.require_same(state, policy.model_name or "the new model", checkpoint)
            restore(self._optimizer, state, checkpoint)
        self._offloaded = Offloaded()
        self._has_imitated = False
        self._lesson: Lesson | None = None

    def measure(self, samples: list[Any], quantity: Quantity) -> dict[Any, list[float]]:
        raise UsageError("this objective is for language models, and does not apply with `embodied`")

    def begin_step(self, mini_batches: list[MiniBatch], objective: Objective, version: int) -> list[MiniBatch]:
        self._offloaded.restore()
        table = mini_batches[0].table
        if DEMONSTRATED in table:
            self._has_imitated = True
            self._lesson = Imitation(self.weights.policy, table)
            return mini_batches
        self._forget_imitation()
        rows = numpy.unique(numpy.concatenate([batch.rows for batch in mini_batches]))
        is_on_policy = not self._config.max_staleness
        self._lesson = Reinforcement(self.weights.policy, table, rows, objective, self._options.ratio, is_on_policy)
        if objective.needs_start_logprobs:
            for own, _ in self._micro_batches(numpy.arange(len(table["steps"]))):
                self._lesson.note_start(own)
        return mini_batches

    def forward_backward(self, batch: MiniBatch, objective: Objective) -> Pass:
        assert self._lesson
        self._optimizer.zero_grad(set_to_none=False)
        entries = sum(sharding.from_all(self._lesson.entries_in(batch.rows)))
        loss = 0.0
        totals: dict[str, Total] = {}
        for rows, counts in self._micro_batches(batch.rows):
            value, metrics = self._lesson.loss(rows, counts / entries)
            # FSDP2 averages the ranks' gradients, and they must add up.
            (value * sharding.count()).backward()
            if counts:
                loss += value.item()
                add_totals(totals, metrics)
        self._lesson.end_mini_batch()
        of_all: dict[str, Total] = {}
        of_ranks = sharding.from_all((loss, totals))
        for _, theirs in of_ranks:
            add_totals(of_all, {name: Total(*total) for name, total in theirs.items()})
        return Pass(sum(loss for loss, _ in of_ranks), of_all)

    def optim_step(self, learning_rate: float) -> float | None:
        """The model and its heads are clipped apart, so that a large error of the value does not slow the policy."""
        groups = self._optimizer.param_groups
        gradients = [[parameter.grad for parameter in group["params"]] for group in groups]
        norms = [sharding.whole(torch.nn.utils.get_total_norm(own)).item() for own in gradients]
        if not math.isfinite(sum(norms)):
            return None
        rates = (learning_rate, self._options.head_learning_rate if learning_rate else 0)
        for group, own, norm, rate in zip(groups, gradients, norms, rates, strict=True):
            group["lr"] = rate
            if norm > (limit := self._config.max_grad_norm or math.inf):
                torch._foreach_mul_(own, limit / norm)
        self._optimizer.step()
        return float(norms[0])

    def end_step(self) -> Json:
        assert self._lesson
        of_ranks = sharding.from_all(self._lesson.counts())
        self._lesson = None
        return {name: sum(counts[name] for counts in of_ranks) for name in of_ranks[0]}

    def export(self, form: Form) -> NamedTensors:
        self._offloaded.restore()
        return self.weights.tensors(self.dtype)

    def describe(self, form: Form) -> Json:
        return self.weights.description.model_dump()

    def save(self, folder: Path) -> None:
        self._offloaded.restore()
        self._forget_imitation()
        self.weights.save_trained(folder)
        save_state(self._optimizer, self.weights.base_digests._asdict(), folder)

    def finish(self, folder: Path) -> None:
        self._offloaded.restore()
        self.weights.save_whole(folder)

    def offload(self, only_if_large: bool) -> None:
        if not (only_if_large and takes_little_memory(self.device)):
            moments = [tensor for state in self._optimizer.state.values() for tensor in state.values()]
            gradients = [parameter.grad for parameter in self._optimizer.state if parameter.grad is not None]
            self._offloaded.take([*self.weights.all_parameters, *moments], gradients)
        torch.cuda.empty_cache()

    def _micro_batches(self, rows: Array) -> list[tuple[Array, bool]]:
        """Return each with whether it counts. Ranks pass through the layers in step, so all need as many."""
        count = max(sharding.from_all(math.ceil(len(rows) / self._options.micro_batch_size)))
        return [(own, True) if len(own) else (numpy.zeros(1, int), False) for own in numpy.array_split(rows, count)]

    def _forget_imitation(self) -> None:
        """Adam's moments from another loss would give the first updates the wrong size."""
        if self._has_imitated:
            self._has_imitated = False
            for state in self._optimizer.state.values():
                for tensor in state.values():
                    tensor.zero_()
