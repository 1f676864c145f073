"""The critic of a language model: a linear head on the policy's last hidden state, with an optimizer of its own."""

import math

import torch

from ng_core.jsontext import Json
from trainer_server.backends.common.micro_batch import Stretch
from trainer_server.distributed import sharding


class ValueHead:
    """It is small, so each rank holds all of it."""

    def __init__(self, hidden_size: int, learning_rate: float, device: torch.device) -> None:
        # The weights, and then the bias. At zero, the first steps send no noise into the policy's layers.
        self._weights = torch.zeros(hidden_size + 1, device=device, requires_grad=True)
        self.gradient = self._weights.grad = torch.zeros_like(self._weights)
        self._learning_rate = learning_rate
        self._optimizer = torch.optim.Adam([self._weights], lr=learning_rate)

    def __call__(self, states: torch.Tensor, stretch: Stretch) -> torch.Tensor:
        """Return [token]: the value of the state in which each of the stretch's tokens was drawn."""
        hidden = torch.cat([states[rows.states][rows.of_tokens] for rows in stretch.rows]).float()
        # Models' states differ in size by orders of magnitude, and one learning rate must suit them all.
        directions = torch.nn.functional.normalize(hidden, dim=1)
        return directions @ self._weights[:-1] + self._weights[-1]

    def step(self, divisor: float) -> None:
        """The sum of all ranks' gradients is `divisor` times the true one."""
        if sharding.count() > 1:
            torch.distributed.all_reduce(self.gradient)
        self.gradient /= divisor
        if math.isfinite(self.gradient.norm().item()):
            self._optimizer.step()

    def state(self) -> Json:
        return {"weights": self._weights.detach().cpu(), "optimizer": self._optimizer.state_dict()}

    def restore(self, state: Json) -> None:
        with torch.no_grad():
            self._weights.copy_(state["weights"])
        self._optimizer.load_state_dict(state["optimizer"])
        # A branch may have another.
        self._optimizer.param_groups[0]["lr"] = self._learning_rate
