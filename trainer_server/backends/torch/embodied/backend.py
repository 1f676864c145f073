"""One update of a policy for a simulator: the clipped loss on chunks of actions, and the value's error."""

from pathlib import Path

import numpy
import torch

from ng_core.jsontext import Json
from ng_core.modeling.actor import Actor, Blueprint
from ng_core.modeling.devices import choose_device
from ng_core.modeling.networks import Tensor
from ng_core.protocol.arrays import Array, observation_in
from ng_core.protocol.errors import UsageError
from trainer_server.backends.base import clipped, loss_of
from trainer_server.backends.torch.embodied.optimizer import FlatAdamW
from trainer_server.config import TrainerConfig
from trainer_server.data.transitions import MiniBatch
from trainer_server.objectives.advantages import GAE


class EmbodiedPolicy:
    def __init__(self, config: TrainerConfig, policy: Json, checkpoint: Path | None) -> None:
        assert config.embodied
        self._config, self._options, self._loss = config, config.embodied, loss_of(config)
        torch.set_num_threads(config.threads or 1)
        blueprint, device = Blueprint.model_validate(policy["blueprint"]), choose_device(config.device, "auto")[0]
        start = checkpoint or (Path(policy["model_name"]) if policy["model_name"] else None)
        self.actor = Actor(blueprint, device, config.seed % 2**63, start)
        if config.advantage == GAE and not self.actor.has_value:
            raise UsageError(f"advantage: gae needs a value, and the network {blueprint.network} gives none")
        self._optimizer = FlatAdamW(self.actor.network, config, checkpoint)

    def update(self, mini_batches: list[MiniBatch], learning_rate: float) -> Json:
        config, arrays, device = self._config, dict(mini_batches[0].table), self.actor.device
        instructions = arrays.pop("instruction")
        table = {name: torch.from_numpy(array).to(device) for name, array in arrays.items()}
        # The actions of a chunk that came after its episode's end were never taken.
        taken = (torch.arange(table["logprob"].shape[1], device=device) < table["steps"][:, None]).float()
        inputs = observation_in(table) | {"action": table["action"], "taken": taken}

        def judge(rows: Array, with_entropy: bool) -> tuple[Tensor, Tensor, Tensor]:
            index = torch.from_numpy(rows).to(device)
            some = {name: tensor.index_select(0, index) for name, tensor in inputs.items()}
            logprob, entropy, value = self.actor.judge(some, instructions[rows].tolist(), some["action"], with_entropy)
            return (logprob * some["taken"]).sum(1), (entropy * some["taken"]).sum(1) if with_entropy else None, value

        with torch.no_grad():
            pieces = numpy.array_split(numpy.arange(len(taken)), -(-len(taken) // self._options.mini_batch_size))
            start, entropy, _ = map(torch.cat, zip(*(judge(rows, True) for rows in pieces), strict=True))
        sampler = (table["logprob"] * taken).sum(1)
        known = torch.stack([start, sampler, table["advantage"], table.get("target", start)])
        done = []
        for batch in mini_batches:
            logprob, *rest = judge(batch.rows, bool(config.entropy_coefficient))
            loss = self._loss_of(logprob, *rest, *known.index_select(1, torch.from_numpy(batch.rows).to(device)))
            if (norm := self._optimizer.step(loss, learning_rate)) is not None:
                done.append((loss.item(), norm, logprob.detach(), batch.rows))
        if learning_rate and (after_update := getattr(self.actor.network, "after_update", None)):
            with torch.no_grad():
                after_update(table["state"])

        row = {"updates_skipped": len(mini_batches) - len(done), "environment_steps": int(table["steps"].sum())}
        means = {"logprob_abs_diff": (start - sampler).abs(), "entropy": entropy}
        means |= {"value_loss": (table["target"] - table["value"]).square()} if "target" in table else {}
        if done:
            losses, norms, logprobs, rows = zip(*done, strict=True)
            order = numpy.concatenate(rows)
            means |= {"loss": torch.tensor(losses), "grad_norm": torch.tensor(norms)}
            means["clip_fraction"] = clipped(config, torch.cat(logprobs), start[order], sampler[order])
        return row | {name: values.float().mean().item() for name, values in means.items()}

    def export(self, folder: Path) -> None:
        self.actor.save(folder)

    finish = export

    def save(self, folder: Path) -> None:
        self.actor.save(folder)
        self._optimizer.save(folder)

    def offload(self) -> None:
        """It never takes turns with the sampler."""

    def _loss_of(self, logprob: Tensor, entropy: Tensor, value: Tensor, *known: Tensor) -> Tensor:
        config, (start, sampler, advantage, target) = self._config, known
        losses = self._loss(logprob, start, sampler, advantage)
        loss = (losses - config.entropy_coefficient * entropy if config.entropy_coefficient else losses).mean()
        if config.advantage == GAE:
            loss = loss.add(torch.nn.functional.mse_loss(value, target), alpha=self._options.value_coefficient)
        return loss
