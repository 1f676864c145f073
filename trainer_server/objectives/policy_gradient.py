"""The objective of reinforcement learning and of distillation."""

from functools import partial
from typing import Any

import torch

from ng_core.config.implementations import load_function
from ng_core.protocol.errors import UsageError
from trainer_server.measures import Measure, Total
from trainer_server.objectives import losses
from trainer_server.objectives.advantages import GAE
from trainer_server.objectives.config import BUILT_IN_LOSSES, ObjectiveConfig
from trainer_server.objectives.objective import Loss, Objective, Predictions, Targets
from trainer_server.objectives.token_gae import with_gae


class PolicyGradient(Objective):
    """The config's `loss`, with its KL, entropy and value terms."""

    def __init__(self, config: ObjectiveConfig) -> None:
        self._config = config
        self._clip = losses.Clip(config.clip_low, config.clip_high, config.dual_clip)
        self._token_loss = None if config.loss == "gspo" else _token_loss(config, self._clip)
        self.needs_start_logprobs = config.loss not in ("ppo", "cispo")
        self.needs_reference_logprobs = bool(config.kl_coefficient)
        self.needs_entropy = bool(config.entropy_coefficient)
        has_other_terms = config.kl_coefficient or config.entropy_coefficient or config.has_value_head
        self.ignores_zero_advantage = config.loss in BUILT_IN_LOSSES and not has_other_terms

    def prepare(self, mini_batches: list[Any], measure: Measure) -> tuple[list[Any], dict[str, Total]]:
        if not self._config.has_value_head:
            return mini_batches, {}
        values = measure([sample for samples in mini_batches for sample in samples], "values")
        return with_gae(mini_batches, values, self._config.critic.gae_lambda)

    def __call__(self, predicted: Predictions, targets: Targets) -> Loss:
        config = self._config
        logprobs = predicted.logprobs
        loss = self._policy_loss(logprobs, targets)
        metrics = {"clip_fraction": self._clipped(logprobs.detach(), targets)}
        if self.needs_reference_logprobs:
            assert targets.reference_logprobs is not None
            metrics["kl"] = losses.kl(logprobs, targets.reference_logprobs, config.kl_estimator)
            loss = loss + config.kl_coefficient * metrics["kl"]
        if self.needs_entropy:
            assert predicted.entropy is not None
            loss = loss - config.entropy_coefficient * predicted.entropy
        if config.advantage == GAE:
            assert predicted.values is not None and targets.returns is not None
            errors = torch.nn.functional.mse_loss(predicted.values, targets.returns, reduction="none")
            loss = loss.add(errors, alpha=(config.embodied or config.critic).value_coefficient)
        return Loss((loss * targets.weights).sum(), metrics)

    def _policy_loss(self, logprobs: torch.Tensor, targets: Targets) -> torch.Tensor:
        start = targets.start_logprobs
        if self._token_loss:
            return self._token_loss(logprobs, start, targets.sampler_logprobs, targets.advantages)
        assert targets.lengths is not None
        config = self._config
        # GSPO's clip is narrower than a sampler's rounding, so its ratio is to the trainer's own log-probs.
        weight = losses.importance(
            start, targets.sampler_logprobs, cap=config.importance_cap, drop=config.drop_above_cap
        )
        return weight * losses.gspo(logprobs, start, targets.advantages, targets.lengths, clip=self._clip)

    def _clipped(self, logprobs: torch.Tensor, targets: Targets) -> torch.Tensor:
        name = self._config.loss
        if name == "gspo":
            assert targets.lengths is not None
            ratio = losses.sequence_ratio(logprobs, targets.start_logprobs, targets.lengths)
        else:
            anchor = targets.start_logprobs if name == "decoupled_ppo" else targets.sampler_logprobs
            ratio = (logprobs - anchor).exp()
        is_above = ratio > 1 + self._clip.high
        return is_above if name == "cispo" else is_above | (ratio < 1 - self._clip.low)


def _token_loss(config: ObjectiveConfig, clip: losses.Clip) -> losses.TokenLoss:
    if config.loss == "ppo":
        return partial(losses.ppo, clip=clip)
    if config.loss == "cispo":
        return partial(losses.cispo, clip=clip)
    if config.loss == "decoupled_ppo":
        return partial(losses.decoupled_ppo, clip=clip, cap=config.importance_cap, drop=config.drop_above_cap)
    own = load_function(config.loss)
    unit = "transition" if config.embodied else "token"

    def checked(logprobs: torch.Tensor, *others: torch.Tensor) -> torch.Tensor:
        loss = own(logprobs, *others)
        if not isinstance(loss, torch.Tensor) or loss.shape != logprobs.shape or not loss.requires_grad:
            raise UsageError(f"loss: {config.loss} must return a loss for each {unit} that depends on its log-prob")
        return loss

    return checked
