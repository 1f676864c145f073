"""Flow matching as a policy: denoising steps that are Gaussian, and so have a log-prob."""

import math
from abc import abstractmethod
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributions import Beta, Normal

from ng_core.modeling.vla.inputs import Observations
from ng_core.modeling.vla.policy import Evaluation, Head, Tensors, VlaPolicy
from ng_core.protocol.errors import UsageError

# The logarithms of the least and the greatest deviation that flow-noise can learn.
_LOG_DEVIATIONS = (math.log(0.08), math.log(0.16))


class Prefix(NamedTuple):
    """What the vision-language model made of the observations. Every denoising step attends to it."""

    cache: Any
    mask: Tensor  # [batch, token]
    hidden: Tensor  # [batch, token, hidden]
    state: Tensor  # [batch, padded state], normalized


class FlowPolicy(VlaPolicy):
    """Time runs from noise at 1 to actions at 0. A point on the way is [batch, horizon, padded action]."""

    @abstractmethod
    def encode(self, seen: Observations) -> Prefix: ...

    @abstractmethod
    def velocity(self, prefix: Prefix, point: Tensor, time: Tensor) -> Tensor: ...

    @abstractmethod
    def normalized(self, actions: Tensor) -> Tensor: ...

    def add_heads(self, output: nn.Linear, prefix_size: int, horizon: int, own_steps: int) -> None:
        """`output` turns the expert's last hidden states into velocities."""
        if self.blueprint.chunk_size > horizon:
            raise UsageError(f"chunk_size is {self.blueprint.chunk_size}, but the model predicts {horizon} actions")
        self.horizon = horizon
        self.steps = self.blueprint.flow.steps or own_steps
        self._padded_size = output.out_features
        self._learns_noise = self.blueprint.flow.method == "noise"
        self.heads["value"] = Head(prefix_size + self.inputs.state_size, 1)
        self.heads["noise"] = Head(output.in_features, output.out_features)
        self._expert_states: list[Tensor] = []
        output.register_forward_pre_hook(lambda _, arguments: self._expert_states.append(arguments[0]))

    def draw(self, count: int, generator: torch.Generator) -> Tensors:
        shape = (self.horizon, self._padded_size)
        return {
            "start": torch.randn(count, *shape, generator=generator),
            "noise": torch.randn(count, self.steps, *shape, generator=generator),
            "noisy_step": torch.randint(self.steps, (count,), generator=generator),
        }

    def act(self, seen: Observations, chance: Tensors, explores: bool) -> Tensors:
        prefix = self._encoded(seen)
        noisy_step = chance["noisy_step"]
        points = [chance["start"]]
        densities = []
        for step in range(self.steps):
            end_of_ode, gaussian = self._step(prefix, points[-1], torch.full_like(noisy_step, step))
            is_noisy = ((noisy_step == step) | self._learns_noise) & explores
            noisy = gaussian.mean + gaussian.stddev * chance["noise"][:, step]
            points.append(torch.where(is_noisy[:, None, None], noisy, end_of_ode))
            densities.append(gaussian.log_prob(points[-1]))
        chain = torch.stack(points, 1)
        if self._learns_noise:
            kept = {"denoising_points": chain}
            logprobs = _mean_with_start(points[0], densities)
        else:
            rows = torch.arange(len(chain), device=chain.device)
            around = torch.stack([chain[rows, noisy_step], chain[rows, noisy_step + 1]], 1)
            kept = {"denoising_points": around, "denoising_step": noisy_step}
            logprobs = torch.stack(densities, 1)[rows, noisy_step]
        action = self.to_simulator(self.unnormalized(self._played(points[-1])))
        return {"action": action, "logprob": self._played(logprobs), "value": self._value(prefix), **kept}

    def evaluate(self, seen: Observations, chosen: Tensors) -> Evaluation:
        prefix = self._encoded(seen)
        points = chosen["denoising_points"].unbind(1)
        if self._learns_noise:
            steps = torch.arange(self.steps, device=self.device)[:, None].expand(-1, len(points[0]))
            gaussians = [self._step(prefix, point, step)[1] for point, step in zip(points, steps, strict=False)]
            densities = [gaussian.log_prob(point) for gaussian, point in zip(gaussians, points[1:], strict=True)]
            logprobs = _mean_with_start(points[0], densities)
            entropy = torch.stack([gaussian.entropy() for gaussian in gaussians]).mean(0)
        else:
            gaussian = self._step(prefix, points[0], chosen["denoising_step"])[1]
            logprobs = gaussian.log_prob(points[1])
            entropy = gaussian.entropy()
        return Evaluation(self._played(logprobs), self._played(entropy), self._value(prefix))

    def imitation_loss(self, seen: Observations, actions: Tensor) -> Tensor:
        target = self.normalized(self.from_simulator(actions))
        target = nn.functional.pad(target, (0, self._padded_size - target.shape[-1]))
        noise = torch.randn_like(target)
        # All three models are trained on these times, which favour the noisy end.
        time = 0.001 + 0.999 * Beta(1.5, 1.0).sample((len(target),)).to(target.device)
        velocity, _ = self._predict(self._encoded(seen), target.lerp(noise, time[:, None, None]), time)
        return (velocity - (noise - target)).square().mean(-1)

    def _encoded(self, seen: Observations) -> Prefix:
        with self.mixed_precision():
            return self.encode(seen)

    def _predict(self, prefix: Prefix, point: Tensor, time: Tensor) -> tuple[Tensor, Tensor]:
        """Return the velocity, and the expert's hidden states that gave it."""
        self._expert_states.clear()
        with self.mixed_precision():
            velocity = self.velocity(prefix, point, time)
        return velocity.float(), self._expert_states.pop()

    def _step(self, prefix: Prefix, point: Tensor, step: Tensor) -> tuple[Tensor, Normal]:
        """Return where the ODE leads, and the distribution of a noisy step. `step` is [batch], and counts from 0."""
        length = 1 / self.steps
        time = 1 - step * length
        velocity, states = self._predict(prefix, point, time)
        end_of_ode = point - length * velocity
        if self._learns_noise:
            with self.mixed_precision():
                share = (self.heads["noise"](states).tanh() + 1) / 2
            low, high = _LOG_DEVIATIONS
            return end_of_ode, Normal(end_of_ode, (low + share * (high - low)).exp(), validate_args=False)
        # The SDE whose points are distributed as the ODE's are.
        time = time[:, None, None]
        sigma = self.blueprint.flow.noise_level * (time / (1 - time).clamp(min=length)).sqrt()
        mean = end_of_ode - length * sigma.square() / (2 * time) * (point + (1 - time) * velocity)
        return end_of_ode, Normal(mean, sigma * math.sqrt(length), validate_args=False)

    def _value(self, prefix: Prefix) -> Tensor:
        """It sees no noise, and its errors never reach the model."""
        weights = prefix.mask / prefix.mask.sum(1, keepdim=True)
        mean = (prefix.hidden.detach().float() * weights[..., None]).sum(1)
        features = torch.cat([mean, prefix.state[:, : self.inputs.state_size]], 1)
        with self.mixed_precision():
            values: Tensor = self.heads["value"](features)
        return values.squeeze(1)

    def _played(self, point: Tensor) -> Tensor:
        return point[:, : self.blueprint.chunk_size, : self.blueprint.spaces.action_size]


def _mean_with_start(start: Tensor, densities: list[Tensor]) -> Tensor:
    of_start = -0.5 * (start.square() + math.log(math.tau))
    return torch.stack([of_start, *densities]).mean(0)
