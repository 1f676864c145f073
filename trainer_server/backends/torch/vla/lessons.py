"""From rows of a table to a loss: by reinforcement for transitions, and by imitation for demonstrations."""

from abc import ABC, abstractmethod

import numpy
import torch
from torch import Tensor

from ng_core.modeling.vla.inputs import Observations
from ng_core.modeling.vla.policy import Evaluation, VlaPolicy
from ng_core.protocol.arrays import Array, Arrays, observation_in
from ng_core.protocol.errors import UsageError
from trainer_server.data.demonstrations import DEMONSTRATED
from trainer_server.gap import ON_POLICY_GAP
from trainer_server.measures import Total
from trainer_server.objectives.objective import Objective, Predictions, Targets


class Lesson(ABC):
    """The table stays on the host, and only a micro-batch's rows go to the device."""

    def __init__(self, policy: VlaPolicy, table: Arrays) -> None:
        self._policy = policy
        self._table = table

    @abstractmethod
    def entries_in(self, rows: Array) -> int:
        """Return how many terms these rows add to the mean that is the loss."""

    @abstractmethod
    def loss(self, rows: Array, weight: float) -> tuple[Tensor, dict[str, Total]]:
        """Return the sum of their terms times `weight`, and their metrics."""

    def end_mini_batch(self) -> None:
        return

    def counts(self) -> dict[str, int]:
        return {}

    def _seen(self, rows: Array) -> Observations:
        return self._policy.inputs.select(self._table, rows, self._table["instruction"][rows].tolist())

    def _column(self, name: str, rows: Array) -> Tensor:
        return torch.from_numpy(self._table[name][rows]).to(self._policy.device)

    def _is_real(self, rows: Array, length: int) -> Tensor:
        """Return [row, length], which is false for the actions after an episode's end."""
        return torch.arange(length, device=self._policy.device) < self._column("steps", rows)[:, None]


class Imitation(Lesson):
    def __init__(self, policy: VlaPolicy, table: Arrays) -> None:
        super().__init__(policy, table)
        for instruction in set(table["instruction"]):
            if problem := policy.instruction_problem(instruction):
                raise UsageError(f"warm_start.demonstrations: {problem}")
        if problem := policy.demonstration_problem(torch.from_numpy(table[DEMONSTRATED][:, 0])):
            raise UsageError(f"warm_start.demonstrations: {problem}")

    def entries_in(self, rows: Array) -> int:
        return int(self._table["steps"][rows].clip(max=self._policy.horizon).sum())

    def loss(self, rows: Array, weight: float) -> tuple[Tensor, dict[str, Total]]:
        policy = self._policy
        losses: Tensor = policy(policy.imitation_loss, self._seen(rows), self._column(DEMONSTRATED, rows))
        return losses[self._is_real(rows, policy.horizon)].sum() * weight, {}


class Reinforcement(Lesson):
    """An entry is what has one probability ratio: a chunk, an action or a token."""

    def __init__(
        self, policy: VlaPolicy, table: Arrays, rows: Array, objective: Objective, ratio: str, is_on_policy: bool
    ) -> None:
        super().__init__(policy, table)
        self._objective = objective
        self._ratio = ratio
        self._is_on_policy = is_on_policy
        self._environment_steps = int(table["steps"][rows].sum())
        self._has_moved = False
        # [row, chunk, action], under the step's starting weights, if the objective asks for them.
        self._start = numpy.zeros_like(table["logprob"])

    @torch.no_grad()
    def note_start(self, rows: Array) -> None:
        self._start[rows] = self._evaluate(rows).logprobs.numpy(force=True)

    def entries_in(self, rows: Array) -> int:
        actions = int(self._table["steps"][rows].sum())
        return {"chunk": len(rows), "action": actions, "token": actions * int(self._start.shape[2])}[self._ratio]

    def loss(self, rows: Array, weight: float) -> tuple[Tensor, dict[str, Total]]:
        found = self._evaluate(rows)
        sampled = self._column("logprob", rows)
        is_played = self._is_real(rows, sampled.shape[1])[:, :, None].expand_as(sampled)
        # [entry]: the row that each belongs to.
        owners = self._ratio_mask(is_played).nonzero()[:, 0]
        logprobs = self._entries(found.logprobs, is_played)
        start = logprobs.detach()
        if self._objective.needs_start_logprobs:
            start = self._entries(torch.from_numpy(self._start[rows]).to(sampled.device), is_played)
        returns = self._column("target", rows) if "target" in self._table else None
        targets = Targets(
            lengths=None,
            weights=weight,
            advantages=self._column("advantage", rows)[owners],
            sampler_logprobs=self._entries(sampled, is_played),
            start_logprobs=start,
            returns=None if returns is None else returns[owners],
        )
        entropy = self._entries(found.entropy, is_played)
        loss = self._objective(Predictions(logprobs, entropy, found.values[owners]), targets)
        metrics = loss.metrics | {"entropy": entropy}
        if returns is not None:
            metrics["value_loss"] = (found.values - returns).square()
        if not self._has_moved:
            metrics["logprob_abs_diff"] = (found.logprobs - sampled).abs()[is_played]
            if self._is_on_policy:
                metrics[ON_POLICY_GAP] = metrics["logprob_abs_diff"]
        return loss.value, {name: Total(each.detach().sum().item(), len(each)) for name, each in metrics.items()}

    def end_mini_batch(self) -> None:
        self._has_moved = True

    def counts(self) -> dict[str, int]:
        return {"environment_steps": self._environment_steps}

    def _evaluate(self, rows: Array) -> Evaluation:
        names = self._table.keys() - observation_in(self._table).keys() - {"instruction"}
        chosen = {name: self._column(name, rows) for name in names}
        return self._policy(self._policy.evaluate, self._seen(rows), chosen)  # type: ignore[no-any-return]

    def _entries(self, numbers: Tensor, is_played: Tensor) -> Tensor:
        """Sum [row, chunk, action] to [entry]."""
        played = numbers.where(is_played, 0)
        sums = played if self._ratio == "token" else played.sum(2 if self._ratio == "action" else (1, 2))
        return sums[self._ratio_mask(is_played)]

    def _ratio_mask(self, is_played: Tensor) -> Tensor:
        return {"chunk": is_played[:, 0, 0], "action": is_played[:, :, 0], "token": is_played}[self._ratio]
