"""One update of a language model: gradients by micro-batch, then AdamW."""

import math
from collections import defaultdict
from functools import partial
from pathlib import Path
from typing import Any

import torch

from ng_core.config.implementations import load_function
from ng_core.errors import UsageError
from ng_core.jsontext import Json
from ng_core.policies.language_model import choose_device, describe, load_language_model
from trainer_server import losses
from trainer_server.batching import Sample
from trainer_server.config import TrainerConfig
from trainer_server.language_model.forward import Forward, Targets, Tensor
from trainer_server.language_model.packing import packs
from trainer_server.language_model.weights import Trainable, digest_of

_OPTIMIZER_FILE = "optimizer.pt"


class LanguageModel:
    def __init__(self, config: TrainerConfig, name: str, revision: str | None, checkpoint: Path | None) -> None:
        self._config, self._loss = config, _loss_of(config)
        self._device, dtype = choose_device(config.device, config.dtype)
        self._dtype, self._on_gpu = getattr(torch, dtype), self._device.startswith("cuda")
        torch.manual_seed(config.seed)
        self._tokenizer = describe(name, revision).tokenizer
        self.weights = Trainable(name, revision, self._device, dtype, config.lora, checkpoint)
        self.forward = Forward(self.weights.model, self._dtype)
        if self._on_gpu if config.activation_checkpointing == "auto" else config.activation_checkpointing:
            self.weights.checkpoint_activations()
        self._base_digest = self.weights.base_digest
        if config.kl_coefficient and not config.lora:
            reference = load_language_model(name, self._device, dtype, revision)
            self._reference, self._base_digest = Forward(reference, self._dtype), digest_of(reference)
        for parameter in self.weights.parameters.values():
            # So that a step over skipped groups moves the weights as a pass over them would.
            parameter.grad = torch.zeros_like(parameter)
        options = {"betas": config.adam_betas, "weight_decay": config.weight_decay, "fused": True}
        self.optimizer = torch.optim.AdamW(self.weights.parameters.items(), **options)
        if checkpoint:
            state = torch.load(checkpoint / _OPTIMIZER_FILE, map_location="cpu", weights_only=True)
            if state.get("base_digest") != self._base_digest:
                raise UsageError(f"the weights of {name} have changed, so {checkpoint} can't be resumed on them")
            self.optimizer.load_state_dict(state["optimizer"])
            torch.set_rng_state(state["random"])
            if self._on_gpu and state["gpu_random"] is not None:
                torch.cuda.set_rng_state(state["gpu_random"], self._device)

    def update(self, mini_batches: list[list[Sample]], learning_rate: float) -> Json:
        config, means = self._config, _Means()
        needs_all = config.kl_coefficient or config.entropy_coefficient or ":" in config.loss
        kept = [[sample for sample in batch if needs_all or any(sample.advantages)] for batch in mini_batches]
        work = [self._micro_batches(samples) for samples in kept]
        if not work[0]:
            for targets in self._micro_batches([s for s in mini_batches[0] if s.group == mini_batches[0][0].group]):
                means.add("logprob_abs_diff", (self.forward.logprobs(targets) - targets.sampler).abs())
        # The first mini-batch sees the step's starting weights anyway, and plain PPO does not use them.
        later = [targets for batch in work[1:] for targets in batch if config.loss != "ppo"]
        starts = {targets: self.forward.logprobs(targets) for targets in later}
        self.optimizer.param_groups[0]["lr"], skipped = learning_rate, 0
        for number, batch in enumerate(work):
            loss = sum(self._backward(targets, starts.get(targets), number == 0, means) for targets in batch)
            norm = torch.nn.utils.clip_grad_norm_(self.weights.parameters.values(), config.max_grad_norm or math.inf)
            if math.isfinite(loss) and norm.isfinite():
                self.optimizer.step()
                means.add("loss", torch.tensor([loss]))
                means.add("grad_norm", norm)
            else:
                skipped += 1
            self.optimizer.zero_grad(set_to_none=False)
        groups, used = ({sample.group for batch in batches for sample in batch} for batches in (mini_batches, kept))
        counts = {"updates_skipped": skipped, "tokens_computed": sum(len(t.pack.ids) for batch in work for t in batch)}
        return means.to_json() | counts | {"groups_skipped_share": 1 - len(used) / len(groups)}

    def export(self, folder: Path) -> None:
        self.weights.save_merged(folder, self._dtype)

    def save(self, folder: Path) -> None:
        self.weights.save_trained(folder)
        self._tokenizer.save_pretrained(folder)
        gpu_random = torch.cuda.get_rng_state(self._device) if self._on_gpu else None
        state = {"optimizer": self.optimizer.state_dict(), "random": torch.get_rng_state(), "gpu_random": gpu_random}
        torch.save(state | {"base_digest": self._base_digest}, folder / _OPTIMIZER_FILE)

    def finish(self, folder: Path) -> None:
        self.weights.save_merged(folder, self.weights.model.dtype)
        self._tokenizer.save_pretrained(folder)
        if self._config.lora:
            self.weights.save_trained(folder / "adapter")

    def _micro_batches(self, samples: list[Sample]) -> list[Targets]:
        budget = self._config.micro_batch_tokens if self.forward.takes_trees else None
        return [Targets(pack, self._device) for pack in packs(samples, budget)]

    def _backward(self, targets: Targets, known_start: Tensor | None, unchanged: bool, means: "_Means") -> float:
        """Add a micro-batch's gradient and return its loss. `unchanged` says that this step has not stepped yet."""
        config, total = self._config, 0.0
        reference = self._reference_logprobs(targets) if config.kl_coefficient else None
        states = self.forward.states(targets)
        # Each chunk of logits is differentiated as far as here and then freed. The model's body follows, once.
        cut = states.detach().requires_grad_()
        for tokens, logprobs, entropy in self.forward.chunks(cut, targets, bool(config.entropy_coefficient)):
            sampler = targets.sampler[tokens]
            start = logprobs.detach() if known_start is None else known_start[tokens]
            loss = self._loss(logprobs, start, sampler, targets.advantages[tokens])
            if getattr(loss, "shape", None) != logprobs.shape or not loss.requires_grad:
                raise UsageError(f"loss: {config.loss} must return a loss for each token that depends on its log-prob")
            if reference is not None:
                divergence = losses.kl(logprobs, reference[tokens], config.kl_estimator)
                loss = loss + config.kl_coefficient * divergence
                means.add("kl", divergence)
            weighted = ((loss - config.entropy_coefficient * entropy) * targets.weights[tokens]).sum()
            weighted.backward()
            total += weighted.item()
            ratio = (logprobs.detach() - (start if config.loss == "decoupled_ppo" else sampler)).exp()
            means.add("clip_fraction", (ratio < 1 - config.clip_low) | (ratio > 1 + config.clip_high))
            means.add("entropy", entropy)
            if unchanged or known_start is not None:
                means.add("logprob_abs_diff", (start - sampler).abs())
        if states.requires_grad:  # Not if LoRA is on the head alone.
            states.backward(cut.grad)
        return total

    def _reference_logprobs(self, targets: Targets) -> Tensor:
        if not self._config.lora:
            return self._reference.logprobs(targets)
        with self.weights.without_adapter():
            return self.forward.logprobs(targets)


class _Means:
    def __init__(self) -> None:
        self._values: dict[str, list[Any]] = defaultdict(list)

    def add(self, name: str, values: Tensor) -> None:
        self._values[name].append(values.detach().float().flatten())

    def to_json(self) -> Json:
        return {name: torch.cat(values).mean().item() for name, values in self._values.items()}


def _loss_of(config: TrainerConfig) -> losses.Loss:
    clip = losses.Clip(config.clip_low, config.clip_high, config.dual_clip)
    if config.loss == "ppo":
        return partial(losses.ppo, clip=clip)
    if config.loss == "decoupled_ppo":
        return partial(losses.decoupled_ppo, clip=clip, cap=config.importance_cap, drop=config.drop_above_cap)
    return load_function(config.loss)
