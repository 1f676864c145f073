"""One step's passes over a language model: its mini-batches, a micro-batch at a time, within the memory there is."""

import logging
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import TypeVar

import torch

from ng_core.modeling.devices import free_memory
from ng_core.protocol.errors import RunError
from trainer_server.backends.base import Pass
from trainer_server.backends.config import BackendConfig
from trainer_server.backends.torch.language_model.grammar_masks import GrammarMasks
from trainer_server.backends.torch.language_model.memory_plan import Footprint, MemoryPlan
from trainer_server.backends.torch.language_model.micro_batch import MicroBatch, Stretch
from trainer_server.backends.torch.language_model.packing import packs
from trainer_server.backends.torch.language_model.scorer import Scorer
from trainer_server.backends.torch.language_model.totals import Totals
from trainer_server.backends.torch.language_model.value_head import ValueHead
from trainer_server.data.batching import TrainingSample
from trainer_server.distributed import sharding
from trainer_server.gap import ON_POLICY_GAP
from trainer_server.measures import Quantity, Total
from trainer_server.objectives.objective import Objective, Predictions, Targets

logger = logging.getLogger(__name__)
Result = TypeVar("Result")


@dataclass
class MiniBatch:
    samples: list[TrainingSample]
    # Of the weights at the step's start, and whether they are still those.
    version: int
    is_first: bool
    # Under those weights, for this rank's samples, where they were worked out beforehand.
    start_logprobs: dict[TrainingSample, torch.Tensor] = field(default_factory=dict)
    # Samples without a gradient, which are only compared with the sampler.
    compared: list[TrainingSample] = field(default_factory=list)


class Gradients:
    """Among several ranks, each is given all samples and computes its share."""

    def __init__(
        self,
        scorer: Scorer,
        reference_logprobs: Callable[[MicroBatch], list[torch.Tensor]],
        config: BackendConfig,
        device: torch.device,
        masks: GrammarMasks,
        value_head: ValueHead | None,
    ) -> None:
        self._masks = masks
        self._value_head = value_head
        self._scorer = scorer
        self._reference_logprobs = reference_logprobs
        self._config = config
        self._device = device
        self._footprint = Footprint.of(scorer.model.config.get_text_config(), scorer.dtype.itemsize)
        # Once memory has run out, no later step tries more than this.
        self._ceiling: MemoryPlan | None = None

    def make_plan(self, samples: list[TrainingSample]) -> None:
        config = self._config
        free = None
        if self._device.type == "cuda":
            # Autocast holds a copy of each weight that is kept in float32.
            copies = sum(sharding.local(p).numel() for p in self._scorer.parameters() if p.dtype != self._scorer.dtype)
            free = min(sharding.from_all(free_memory(self._device) - copies * self._scorer.dtype.itemsize))
        self._longest = max((sample.positions[-1] for sample in samples), default=1)
        checkpointing = None if config.activation_checkpointing == "auto" else config.activation_checkpointing
        plan = MemoryPlan.within(free, self._footprint, self._longest, checkpointing)
        if config.micro_batch_tokens != "auto":
            plan = replace(plan, tokens=config.micro_batch_tokens)
        self.plan = plan.at_most(self._ceiling)

    def own_share(self, samples: list[TrainingSample], quantity: Quantity) -> dict[TrainingSample, torch.Tensor]:
        """Return a number for each token with loss of this rank's samples, without a gradient."""
        of_batch = {
            "logprobs": self._scorer.all_logprobs,
            "reference_logprobs": self._reference_logprobs,
            "values": self._values,
        }[quantity]

        def compute() -> dict[TrainingSample, torch.Tensor]:
            found: dict[TrainingSample, torch.Tensor] = {}
            for batch in self._micro_batches(samples):
                for stretch, numbers in zip(batch.stretches, of_batch(batch), strict=True):
                    found.update(zip(stretch.samples, numbers.split(stretch.lengths), strict=True))
            return found

        return self._within_memory(compute)

    def compute(self, mini_batch: MiniBatch, objective: Objective, loss_scale: float) -> tuple[Pass, int]:
        """Replace the parameters' gradients. It also returns how many tokens went through the model."""

        def compute() -> tuple[Pass, int]:
            self._scorer.zero_grad(set_to_none=False)
            if self._value_head:
                self._value_head.gradient.zero_()
            totals = Totals()
            tokens = 0
            for batch in self._micro_batches(mini_batch.compared):
                for stretch, logprobs in zip(batch.stretches, self._scorer.all_logprobs(batch), strict=True):
                    _compare(logprobs, stretch, mini_batch.version, totals if batch.counts else Totals())
            for batch in self._micro_batches(mini_batch.samples):
                self._accumulate(batch, mini_batch, objective, loss_scale, totals if batch.counts else Totals())
                if batch.counts:
                    tokens += len(batch.pack.ids)
            summed = totals.over_ranks()
            return Pass(summed.pop("loss", Total(0, 0)).sum, summed), sum(sharding.from_all(tokens))

        return self._within_memory(compute)

    def _accumulate(
        self, batch: MicroBatch, mini_batch: MiniBatch, objective: Objective, loss_scale: float, totals: Totals
    ) -> None:
        references = self._reference_logprobs(batch) if objective.needs_reference_logprobs else None
        states = self._scorer(batch)
        # Each stretch of logits is differentiated as far as here and then freed. The model's body follows, once.
        cut = states.detach().requires_grad_()
        for number, stretch in enumerate(batch.stretches):
            logprobs, entropy = self._scorer.logprobs(cut, stretch, objective.needs_entropy)
            known = mini_batch.start_logprobs
            start = torch.cat([known[sample] for sample in stretch.samples]) if known else logprobs.detach()
            targets = Targets(
                lengths=stretch.lengths,
                weights=stretch.weights,
                advantages=stretch.advantages,
                sampler_logprobs=stretch.sampler_logprobs,
                start_logprobs=start,
                reference_logprobs=references[number] if references else None,
                returns=stretch.value_targets,
            )
            values = self._value_head(cut, stretch) if self._value_head else None
            loss = objective(Predictions(logprobs, entropy, values), targets)
            # FSDP2 takes the mean over ranks.
            (loss.value * (loss_scale * sharding.count())).backward()
            for name, values in (loss.metrics | {"loss": loss.value, "entropy": entropy}).items():
                totals.add(name, values)
            if objective.is_sampled and (mini_batch.is_first or known):
                _compare(start, stretch, mini_batch.version, totals)
        states.backward(cut.grad)

    def _values(self, batch: MicroBatch) -> list[torch.Tensor]:
        assert self._value_head
        return self._scorer.for_each_stretch(batch, self._value_head)

    def _micro_batches(self, samples: list[TrainingSample]) -> Iterator[MicroBatch]:
        """Each is made ready while the device still works on the one before."""
        self._scorer.checkpoints_activations = self.plan.checkpointing
        budget = self.plan.tokens
        if sharding.count() > 1 and self._config.micro_batch_tokens == "auto":
            # Or one large micro-batch would leave the other ranks idle.
            tokens = sum(sample.positions[-1] for sample in samples)
            budget = min(budget, math.ceil(tokens / sharding.count()))
        # By size, so that ranks work on packs of about the same length at the same time.
        by_size = sorted(packs(samples, budget if self._scorer.tree else None), key=lambda pack: -len(pack.ids))
        for pack, counts in sharding.share(by_size):
            yield MicroBatch(pack, self._device, self.plan.rows, counts, self._masks)

    def _within_memory(self, work: Callable[[], Result]) -> Result:
        while True:
            try:
                return work()
            except torch.OutOfMemoryError:
                # The other ranks are waiting for this one in the middle of a layer, and can't be called back.
                may_checkpoint = self._config.activation_checkpointing is not False
                smaller = self.plan.smaller(self._longest, may_checkpoint) if sharding.count() == 1 else None
                if smaller is None:
                    fixes = "lora, activation_checkpointing, or a lower micro_batch_tokens or max_sequence_tokens"
                    raise RunError(f"the update ran out of memory with {self.plan}; try {fixes}") from None
            # Outside the handler, whose traceback holds the activations.
            self.plan = self._ceiling = smaller
            torch.cuda.empty_cache()
            logger.warning("the update ran out of memory, and goes on with %s", smaller)


def _compare(logprobs: torch.Tensor, stretch: Stretch, version: int, totals: Totals) -> None:
    """`logprobs` are under the weights of this version."""
    difference = (logprobs - stretch.sampler_logprobs).abs()
    totals.add("logprob_abs_diff", difference)
    totals.add(ON_POLICY_GAP, difference * stretch.temperatures.clamp(max=1), where=stretch.versions == version)
