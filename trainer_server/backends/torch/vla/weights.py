"""A vision-language-action policy with the part of it that is trained, and the folders that it is written to."""

from collections import deque
from pathlib import Path

import safetensors.torch
import torch

from ng_core.modeling.shared_tensors import NamedTensors
from ng_core.modeling.vla.blueprint import VlaBlueprint
from ng_core.modeling.vla.loading import HEADS, Basis, LoraSettings, Trained, add_lora, load_policy, load_trained
from ng_core.modeling.weight_files import shapes_in
from ng_core.protocol.errors import UsageError
from trainer_server.backends.common.base_digests import BaseDigests
from trainer_server.backends.torch.lora import adapted_layers, merged_tensors
from trainer_server.distributed import sharding
from trainer_server.policy_config import Lora
from trainer_server.weight_sync.files import write_tensors, write_weights


class TrainedPolicy:
    """What is trained stays in float32, because bfloat16 would round small steps away."""

    def __init__(
        self,
        blueprint: VlaBlueprint,
        trains: str,
        lora: Lora | None,
        device: torch.device,
        dtype: torch.dtype,
        checkpoint: Path | None,
    ) -> None:
        self.policy = policy = load_policy(blueprint, dtype)
        if trains == "expert" and not blueprint.is_flow:
            raise UsageError(f"vla.trains: {blueprint.family} has no action expert")
        parts = policy.expert() if trains != "all" and blueprint.is_flow else [policy.model]
        adapter = self._lora_in(parts, lora) if lora else None
        if adapter:
            add_lora(policy, adapter)
            parts = []
        for part in (*parts, policy.heads):
            part.requires_grad_()
        self.description = Trained(trained_vla=blueprint.family, lora=adapter, basis=Basis.of(policy, self._trained()))
        self.base_digests = BaseDigests.of(value for value in policy.parameters() if not value.requires_grad)
        for parameter in self._trained().values():
            parameter.data = parameter.data.float()
        if checkpoint:
            self._resume(checkpoint)
        if sharding.count() == 1:
            policy.to(device)
        sharding.shard(policy, policy.layers(), device.type, dtype)
        # FSDP2 puts whole parameters in their place for a pass, so they are looked up only now.
        self.parameters = self._trained()
        self.all_parameters = list(policy.parameters())

    def tensors(self, dtype: torch.dtype) -> NamedTensors:
        for name, parameter in self.parameters.items():
            yield name, sharding.whole(parameter.detach()).to(dtype)

    def save_trained(self, folder: Path) -> None:
        if sharding.rank() == 0:
            write_weights(folder, self.tensors(torch.float32), self.description.model_dump(), is_adapter=False)
        else:
            deque(self.tensors(torch.float32), maxlen=0)

    def save_whole(self, folder: Path) -> None:
        """Write what the model's own library loads, in float32 and with any adapter merged."""
        heads = {name: sharding.whole(value).cpu() for name, value in self.policy.heads.state_dict().items()}
        tensors = merged_tensors(self.policy.model, torch.float32)
        if sharding.rank() > 0:
            deque(tensors, maxlen=0)
            return
        (folder / HEADS).parent.mkdir(parents=True, exist_ok=True)
        safetensors.torch.save_file(heads, folder / HEADS)
        self.policy.save_settings(folder)
        write_tensors(folder, self.policy.as_published(tensors))

    def _trained(self) -> dict[str, torch.nn.Parameter]:
        return {name: value for name, value in self.policy.named_parameters() if value.requires_grad}

    def _lora_in(self, parts: list[torch.nn.Module], lora: Lora) -> LoraSettings:
        model = self.policy.model
        inside = {module for part in parts for module in part.modules()}
        # A token policy reads some rows of its head, and does not call it.
        heads = {module for name, module in model.named_modules() if name.endswith("lm_head")}
        layers = adapted_layers(model, lora, (set(model.modules()) - inside) | heads, None)
        return LoraSettings(rank=lora.rank, alpha=lora.alpha, layers=layers)

    def _resume(self, checkpoint: Path) -> None:
        try:
            is_same = Trained.read(checkpoint, self.description.trained_vla).lora == self.description.lora
            if not is_same or shapes_in(checkpoint).keys() != self._trained().keys():
                raise ValueError(
                    f"{checkpoint} has trained other weights, so lora and vla.trains must stay as they were"
                )
            load_trained(self.policy, checkpoint)
        except ValueError as error:
            raise UsageError(str(error)) from None
