"""One update of a policy for a simulator: the clipped loss on chunks of actions, and the value's error."""

import math
from pathlib import Path

import torch

from ng_core.arrays import observation_in
from ng_core.errors import UsageError
from ng_core.jsontext import Json
from ng_core.policies.actor import Actor, Blueprint
from ng_core.policies.devices import choose_device
from ng_core.policies.networks import Tensor
from trainer_server.advantages import GAE
from trainer_server.backend import loss_of
from trainer_server.config import TrainerConfig
from trainer_server.embodied.batching import MiniBatch

_OPTIMIZER = "optimizer.pt"
_MEASURES = ("loss", "grad_norm", "entropy", "clip_fraction", "value_loss")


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
        self._parameters = [parameter for parameter in self.actor.network.parameters() if parameter.requires_grad]
        options = {"betas": config.adam_betas, "weight_decay": config.weight_decay, "fused": True}
        self._optimizer = torch.optim.AdamW(self._parameters, **options)
        if checkpoint:
            self._optimizer.load_state_dict(torch.load(checkpoint / _OPTIMIZER, device, weights_only=True))

    def update(self, mini_batches: list[MiniBatch], learning_rate: float) -> Json:
        arrays, device = dict(mini_batches[0].table), self.actor.device
        instructions = arrays.pop("instruction")
        table = {name: torch.from_numpy(array).to(device) for name, array in arrays.items()}
        # The actions of a chunk that came after its episode's end were never taken.
        taken = (torch.arange(table["logprob"].shape[1], device=device) < table["steps"][:, None]).float()
        inputs = observation_in(table) | {"action": table["action"], "taken": taken}

        def judge(rows: Tensor) -> tuple[Tensor, ...]:
            some = {name: tensor.index_select(0, rows) for name, tensor in inputs.items()}
            logprob, entropy, value = self.actor.judge(some, instructions[rows.tolist()].tolist(), some["action"])
            return (logprob * some["taken"]).sum(1), (entropy * some["taken"]).sum(1), value

        with torch.no_grad():
            pieces = torch.arange(len(taken), device=device).split(self._options.mini_batch_size)
            start, sampler = torch.cat([judge(rows)[0] for rows in pieces]), (table["logprob"] * taken).sum(1)
        known = torch.stack([start, sampler, table["advantage"], table.get("target", start)])
        self._optimizer.param_groups[0]["lr"], measures = learning_rate, []
        for batch in mini_batches:
            rows = torch.from_numpy(batch.rows).to(device)
            measures += self._step(*judge(rows), *known.index_select(1, rows))
        if learning_rate and (after_update := getattr(self.actor.network, "after_update", None)):
            with torch.no_grad():
                after_update(table["state"])
        means = dict(zip(_MEASURES, torch.stack(measures).mean(0).tolist(), strict=False)) if measures else {}
        counts = {"updates_skipped": len(mini_batches) - len(measures), "environment_steps": int(table["steps"].sum())}
        return means | counts | {"logprob_abs_diff": (start - sampler).abs().mean().item()}

    def export(self, folder: Path) -> None:
        self.actor.save(folder)

    finish = export

    def save(self, folder: Path) -> None:
        self.actor.save(folder)
        torch.save(self._optimizer.state_dict(), folder / _OPTIMIZER)

    def offload(self) -> None:
        """It never takes turns with the sampler."""

    def _step(self, logprob: Tensor, entropy: Tensor, value: Tensor, *known: Tensor) -> list[Tensor]:
        """One optimizer step and its measures, or neither if the gradient is not finite."""
        config, (start, sampler, advantage, target) = self._config, known
        losses, entropy = self._loss(logprob, start, sampler, advantage), entropy.mean()
        if getattr(losses, "shape", None) != logprob.shape or not losses.requires_grad:
            raise UsageError(f"loss: {config.loss} must return a loss for each transition that depends on its log-prob")
        errors = [torch.nn.functional.mse_loss(value, target)] if config.advantage == GAE else []
        loss = sum((self._options.value_coefficient * error for error in errors), losses.mean())
        if config.entropy_coefficient:
            loss = loss - config.entropy_coefficient * entropy
        self._optimizer.zero_grad()
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(self._parameters, config.max_grad_norm or math.inf, foreach=True)
        if not math.isfinite(loss.item() + norm.item()):
            return []
        self._optimizer.step()
        with torch.no_grad():
            ratio = (logprob - (start if config.loss == "decoupled_ppo" else sampler)).exp()
            clipped = (ratio != ratio.clamp(1 - config.clip_low, 1 + config.clip_high)).float().mean()
            return [torch.stack([loss, norm, entropy, clipped, *errors])]
