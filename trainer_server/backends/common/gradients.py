"""One step's passes over a language model: its mini-batches, a micro-batch at a time, within the memory there is."""

import logging
import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import TypeVar

import torch

from ng_core.jsontext import Json
from ng_core.modeling.devices import free_memory
from ng_core.protocol.errors import RunError
from trainer_server.backends.base import Pass
from trainer_server.backends.common.grammar_masks import GrammarMasks
from trainer_server.backends.common.memory_plan import MemoryPlan
from trainer_server.backends.common.micro_batch import MicroBatch, MicroBatches, Stretch
from trainer_server.backends.common.network import Network
from trainer_server.backends.common.packing import packs
from trainer_server.backends.common.totals import Totals
from trainer_server.backends.common.value_head import ValueHead
from trainer_server.backends.config import BackendConfig
from trainer_server.data.batching import TrainingSample
from trainer_server.distributed import sharding
from trainer_server.gap import ON_POLICY_GAP
from trainer_server.measures import Quantity, Total
from trainer_server.objectives.objective import Objective, Predictions, Targets

logger = logging.getLogger(__name__)
Result = TypeVar("Result")
# A number for each token with loss, of those samples whose states this rank computes.
PerToken = dict[TrainingSample, torch.Tensor]


@dataclass
class MiniBatch:
    samples: list[TrainingSample]
    # Of the weights at the step's start, and whether they are still those.
    version: int
    is_first: bool
    # Under those weights and under the reference's, where they were worked out beforehand.
    start_logprobs: PerToken = field(default_factory=dict)
    reference_logprobs: PerToken = field(default_factory=dict)
    # Samples without a gradient, which are only compared with the sampler.
    compared: list[TrainingSample] = field(default_factory=list)
    # How many went through the model in its last pass.
    tokens: int = 0


class Gradients:
    """Among several ranks, each is given all samples and computes its share."""

    def __init__(
        self,
        network: Network,
        reference: Callable[[], AbstractContextManager[Network]],
        config: BackendConfig,
        device: torch.device,
        masks: GrammarMasks,
        value_head: ValueHead | None,
    ) -> None:
        self._masks = masks
        self._value_head = value_head
        self._network = network
        self._reference = reference
        self._config = config
        self._device = device
        # Once memory has run out, no later step tries more than this.
        self._ceiling: MemoryPlan | None = None

    def measure(self, samples: list[TrainingSample], quantity: Quantity) -> dict[TrainingSample, list[float]]:
        self._make_plan(samples)
        own = self._own_share(samples, quantity)
        reported = own if self._network.role.reports else {}
        numbered = [(number, own[sample].tolist()) for number, sample in enumerate(samples) if sample in reported]
        return {samples[number]: found for share in sharding.from_all(numbered) for number, found in share}

    def begin_step(
        self, mini_batches: list[list[TrainingSample]], objective: Objective, version: int
    ) -> list[MiniBatch]:
        self._make_plan([sample for samples in mini_batches for sample in samples])
        batches = []
        for number, samples in enumerate(mini_batches):
            kept = [sample for sample in samples if any(sample.advantages) or not objective.ignores_zero_advantage]
            batch = MiniBatch(kept, version, is_first=number == 0)
            batches.append(batch)
            if batch.is_first and not kept:
                batch.compared = [sample for sample in samples if sample.group == samples[0].group]
            # The first mini-batch sees the step's starting weights anyway.
            if objective.needs_start_logprobs and not batch.is_first:
                batch.start_logprobs = self._own_share(kept, "logprobs")
            if objective.needs_reference_logprobs:
                batch.reference_logprobs = self._own_share(kept, "reference_logprobs")
        groups = {sample.group for samples in mini_batches for sample in samples}
        used = {sample.group for batch in batches for sample in batch.samples}
        self._groups_skipped_share = 1 - len(used) / len(groups)
        self._step = batches
        return batches

    def compute(self, mini_batch: MiniBatch, objective: Objective, loss_scale: float) -> Pass:
        """Replace the parameters' gradients."""
        network = self._network

        def compute() -> Pass:
            totals = Totals()

            def totals_of(batch: MicroBatch) -> Totals:
                return totals if batch.counts and network.role.reports else Totals()

            def compare(batch: MicroBatch, states: torch.Tensor) -> None:
                for stretch in batch.stretches:
                    logprobs, _ = network.logprobs(states, stretch, entropy_grad=False)
                    _compare(logprobs, stretch, mini_batch.version, totals_of(batch))

            def gradient_of(batch: MicroBatch, states: torch.Tensor) -> torch.Tensor:
                return self._gradient_of(states, batch, mini_batch, objective, loss_scale, totals_of(batch))

            if self._value_head:
                self._value_head.gradient.zero_()
            network.checkpoints_activations = self.plan.checkpointing
            network.run_forward(self._micro_batches(mini_batch.compared), compare)
            batches = self._micro_batches(mini_batch.samples)
            network.run_backward(batches, gradient_of)
            tokens = sum(len(pack.ids) for pack, counts in batches.packs if counts and network.role.reports)
            mini_batch.tokens = sum(sharding.from_all(tokens))
            summed = totals.over_ranks()
            return Pass(summed.pop("loss", Total(0, 0)).sum, summed)

        return self._within_memory(compute)

    def end_step(self, flops_per_token: int) -> Json:
        tokens = sum(batch.tokens for batch in self._step)
        self._step = []
        return {
            "tokens_computed": tokens,
            "groups_skipped_share": self._groups_skipped_share,
            "flops": tokens * flops_per_token,
        }

    def _make_plan(self, samples: list[TrainingSample]) -> None:
        config = self._config
        network = self._network
        free = None
        if self._device.type == "cuda":
            # Autocast holds a copy of each weight that is kept in float32.
            copies = sum(sharding.local(p).numel() for p in network.parameters() if p.dtype != network.dtype)
            free = min(sharding.from_all(free_memory(self._device) - copies * network.dtype.itemsize))
        self._longest = max((sample.positions[-1] for sample in samples), default=1)
        checkpointing = None if config.activation_checkpointing == "auto" else config.activation_checkpointing
        plan = MemoryPlan.within(free, network.footprint, self._longest, checkpointing)
        if config.micro_batch_tokens != "auto":
            plan = replace(plan, tokens=config.micro_batch_tokens)
        self.plan = plan.at_most(self._ceiling)

    def _own_share(self, samples: list[TrainingSample], quantity: Quantity) -> PerToken:
        def compute(network: Network) -> PerToken:
            found: PerToken = {}

            def keep(batch: MicroBatch, states: torch.Tensor) -> None:
                for stretch in batch.stretches:
                    if quantity == "values":
                        assert self._value_head
                        numbers = self._value_head(states, stretch)
                    else:
                        numbers, _ = network.logprobs(states, stretch, entropy_grad=False)
                    found.update(zip(stretch.samples, numbers.split(stretch.lengths), strict=True))

            network.run_forward(self._micro_batches(samples), keep)
            return found

        if quantity != "reference_logprobs":
            return self._within_memory(lambda: compute(self._network))
        with self._reference() as reference:
            return self._within_memory(lambda: compute(reference))

    def _gradient_of(
        self,
        states: torch.Tensor,
        batch: MicroBatch,
        mini_batch: MiniBatch,
        objective: Objective,
        loss_scale: float,
        totals: Totals,
    ) -> torch.Tensor:
        # Each stretch of logits is differentiated as far as here and then freed. The model's body follows, once.
        cut = states.detach().requires_grad_()
        for stretch in batch.stretches:
            logprobs, entropy = self._network.logprobs(cut, stretch, objective.needs_entropy)
            known = mini_batch.start_logprobs
            references = mini_batch.reference_logprobs
            start = _joined(known, stretch) if known else logprobs.detach()
            targets = Targets(
                lengths=stretch.lengths,
                weights=stretch.weights,
                advantages=stretch.advantages,
                sampler_logprobs=stretch.sampler_logprobs,
                start_logprobs=start,
                reference_logprobs=_joined(references, stretch) if references else None,
                returns=stretch.value_targets,
            )
            values = self._value_head(cut, stretch) if self._value_head else None
            loss = objective(Predictions(logprobs, entropy, values), targets)
            (loss.value * (loss_scale * self._network.role.gradient_divisor)).backward()
            for name, values in (loss.metrics | {"loss": loss.value, "entropy": entropy}).items():
                totals.add(name, values)
            if objective.is_sampled and (mini_batch.is_first or known):
                _compare(start, stretch, mini_batch.version, totals)
        assert cut.grad is not None
        return cut.grad

    def _micro_batches(self, samples: list[TrainingSample]) -> MicroBatches:
        role = self._network.role
        budget = self.plan.tokens
        if sharding.count() > 1 and self._config.micro_batch_tokens == "auto":
            # Or one large micro-batch would leave the other ranks idle.
            tokens = sum(sample.positions[-1] for sample in samples)
            budget = min(budget, math.ceil(tokens / (role.replicas * role.micro_batches)))
        # By size, so that ranks work on packs of about the same length at the same time.
        by_size = sorted(packs(samples, budget if self._network.tree else None), key=lambda pack: -len(pack.ids))
        own = sharding.share(by_size, role.replica, role.replicas)
        return MicroBatches(own, self._device, self.plan.rows, self._masks)

    def _within_memory(self, work: Callable[[], Result]) -> Result:
        while True:
            try:
                return work()
            except torch.OutOfMemoryError:
                # The other ranks are waiting for this one in the middle of a layer, and can't be called back.
                may_checkpoint = self._config.activation_checkpointing is not False
                smaller = self.plan.smaller(self._longest, may_checkpoint) if sharding.count() == 1 else None
                if smaller is None:
                    first = "lora" if self._config.backend == "torch" else "more parallelism"
                    fixes = f"{first}, activation_checkpointing, or a lower micro_batch_tokens or max_sequence_tokens"
                    raise RunError(f"the update ran out of memory with {self.plan}; try {fixes}") from None
            # Outside the handler, whose traceback holds the activations.
            self.plan = self._ceiling = smaller
            torch.cuda.empty_cache()
            logger.warning("the update ran out of memory, and goes on with %s", smaller)


def _joined(numbers: PerToken, stretch: Stretch) -> torch.Tensor:
    return torch.cat([numbers[sample] for sample in stretch.samples])


def _compare(logprobs: torch.Tensor, stretch: Stretch, version: int, totals: Totals) -> None:
    """`logprobs` are under the weights of this version."""
    difference = (logprobs - stretch.sampler_logprobs).abs()
    totals.add("logprob_abs_diff", difference)
    totals.add(ON_POLICY_GAP, difference * stretch.temperatures.clamp(max=1), where=stretch.versions == version)
