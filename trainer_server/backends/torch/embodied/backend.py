"""The back end for a policy that acts in a simulator. What it learns from is a table with a row for each transition."""

import math
from pathlib import Path
from typing import Any

import numpy
import torch

from ng_core.jsontext import Json
from ng_core.modeling.action_policy import ActionPolicy, Blueprint
from ng_core.modeling.devices import choose_device
from ng_core.modeling.shared_tensors import NamedTensors
from ng_core.protocol.arrays import Array, observation_in
from ng_core.protocol.errors import UsageError
from ng_core.protocol.weights import WeightsReport
from trainer_server.backends.base import Backend, Form, Pass
from trainer_server.backends.torch.embodied.optimizer import FlatAdamW
from trainer_server.config import TrainerConfig
from trainer_server.data.table import MiniBatch
from trainer_server.measures import Quantity
from trainer_server.objectives.advantages import GAE
from trainer_server.objectives.objective import Objective, Predictions, Targets


class EmbodiedBackend(Backend):
    def __init__(self, config: TrainerConfig, policy: WeightsReport, checkpoint: Path | None) -> None:
        assert config.embodied
        self._options = config.embodied
        torch.set_num_threads(config.threads or 1)
        blueprint = Blueprint.model_validate(policy.blueprint)
        device = choose_device(config.device, "auto")[0]
        start = checkpoint or (Path(policy.model_name) if policy.model_name else None)
        self.policy = ActionPolicy(blueprint, device, config.seed % 2**63, start)
        self.device = torch.device(device)
        self.dtype = torch.float32
        if config.advantage == GAE and not self.policy.has_value:
            raise UsageError(f"advantage: gae needs a value, and the network {blueprint.network} gives none")
        self._optimizer = FlatAdamW(self.policy.network, config, checkpoint)

    def measure(self, samples: list[Any], quantity: Quantity) -> dict[Any, list[float]]:
        raise UsageError("this objective is for language models, and does not apply with `embodied`")

    def begin_step(self, mini_batches: list[MiniBatch], objective: Objective, version: int) -> list[Array]:
        arrays = dict(mini_batches[0].table)
        self._instructions = arrays.pop("instruction")
        table = {name: torch.from_numpy(array).to(self.device) for name, array in arrays.items()}
        # The actions of a chunk that came after its episode's end were never taken.
        taken = (torch.arange(table["logprob"].shape[1], device=self.device) < table["steps"][:, None]).float()
        self._inputs = observation_in(table) | {"action": table["action"], "taken": taken}
        count = math.ceil(len(taken) / self._options.mini_batch_size)
        with torch.no_grad():
            pieces = numpy.array_split(numpy.arange(len(taken)), count)
            predicted = [self._predict(rows, with_entropy=True) for rows in pieces]
        start = torch.cat([piece.logprobs for piece in predicted])
        sampler = (table["logprob"] * taken).sum(1)
        # [4, transition]. It is one tensor, so that a mini-batch takes its rows in one call.
        self._known = torch.stack([start, sampler, table["advantage"], table.get("target", start)])
        entropy = torch.cat([piece.entropy for piece in predicted if piece.entropy is not None])
        self._metrics = {"logprob_abs_diff": [(start - sampler).abs()], "entropy": [entropy]}
        if "target" in table:
            self._metrics["value_loss"] = [(table["target"] - table["value"]).square()]
        self._states = table["state"]
        self._steps = int(table["steps"].sum())
        self._has_moved = False
        return [batch.rows for batch in mini_batches]

    def forward_backward(self, batch: Array, objective: Objective) -> Pass:
        start, sampler, advantages, returns = self._known.index_select(1, torch.from_numpy(batch).to(self.device))
        targets = Targets(None, 1 / len(batch), advantages, sampler, start, returns=returns)
        loss = objective(self._predict(batch, objective.needs_entropy), targets)
        self._optimizer.zero_grad()
        loss.value.backward()
        # Averaged at the step's end, because a step has hundreds of passes that take a millisecond each.
        for name, values in loss.metrics.items():
            self._metrics.setdefault(name, []).append(values.detach())
        return Pass(loss.value.item(), {})

    def optim_step(self, learning_rate: float) -> float | None:
        self._has_moved |= bool(learning_rate)
        return self._optimizer.step(learning_rate)

    def end_step(self) -> Json:
        if self._has_moved and (after_update := getattr(self.policy.network, "after_update", None)):
            with torch.no_grad():
                after_update(self._states)
        means = {name: torch.cat(parts).float().mean().item() for name, parts in self._metrics.items()}
        self._inputs = {}
        return means | {"environment_steps": self._steps}

    def export(self, form: Form) -> NamedTensors:
        yield from self.policy.network.state_dict().items()

    def describe(self, form: Form) -> Json:
        return self.policy.description()

    def save(self, folder: Path) -> None:
        self.policy.save(folder)
        self._optimizer.save(folder)

    def finish(self, folder: Path) -> None:
        self.policy.save(folder)

    def offload(self, only_if_large: bool) -> None:
        """It never takes turns with the sampler."""

    def _predict(self, rows: Array, with_entropy: bool) -> Predictions:
        index = torch.from_numpy(rows).to(self.device)
        some = {name: tensor.index_select(0, index) for name, tensor in self._inputs.items()}
        instructions = self._instructions[rows].tolist()
        logprobs, entropy, values = self.policy.evaluate_actions(some, instructions, some["action"], with_entropy)
        taken = some["taken"]
        return Predictions((logprobs * taken).sum(1), None if entropy is None else (entropy * taken).sum(1), values)
