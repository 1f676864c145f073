"""The model that is trained, whole or through LoRA, and the folders that it is written to."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from transformers import PreTrainedModel

from ng_core.jsontext import Json
from ng_core.modeling.shared_tensors import NamedTensors
from ng_core.modeling.source import ModelSource
from ng_core.modeling.vision.families import modules_of_tower
from ng_core.protocol.errors import UsageError
from trainer_server.backends.common.base_digests import BaseDigests
from trainer_server.backends.common.models import save_model, stored_config
from trainer_server.backends.torch.language_model.loading import LoadedModel
from trainer_server.backends.torch.lora import adapted_layers, merged_tensors
from trainer_server.distributed import sharding
from trainer_server.policy_config import Lora

if TYPE_CHECKING:
    from peft import PeftConfig, PeftModel


class Trainable:
    """What is trained stays in float32, because bfloat16 would round small steps away."""

    def __init__(
        self,
        source: ModelSource,
        device: torch.device,
        dtype: str,
        lora: Lora | None,
        checkpoint: Path | None,
        freezes_tower: bool,
    ) -> None:
        if checkpoint and (checkpoint / "adapter_config.json").exists() != bool(lora):
            has = "all weights" if lora else "a LoRA adapter"
            raise UsageError(f"lora: {checkpoint} holds {has} and their optimizer, so a branch must train the same")
        if checkpoint and not lora:
            source = replace(source, model_name=str(checkpoint), revision=None)
        self.loaded = LoadedModel(source, device, dtype if lora else "float32")
        self.model = self.loaded.model
        self._stored_config = stored_config(source)
        self.base_digests = BaseDigests.of(self.loaded.parameters()) if lora else BaseDigests()
        frozen = modules_of_tower(self.model) if freezes_tower else set()
        if freezes_tower and not frozen:
            raise UsageError(f"freeze_vision_tower: {source.model_name} has no vision tower that we know")
        for module in frozen:
            module.requires_grad_(False)
        self._adapter = _with_adapter(self.model, lora, checkpoint, frozen) if lora else None

    @property
    def parameters(self) -> dict[str, torch.nn.Parameter]:
        return {name: value for name, value in self.model.named_parameters() if value.requires_grad}

    def gradients(self) -> list[torch.Tensor]:
        return [parameter.grad for parameter in self.parameters.values() if parameter.grad is not None]

    @contextmanager
    def without_adapter(self) -> Iterator[None]:
        assert self._adapter
        trained = self.parameters.values()
        with self._adapter.disable_adapter():
            # peft freezes them meanwhile, and FSDP2 would take that for good.
            for parameter in trained:
                parameter.requires_grad_()
            yield

    def save_trained(self, folder: Path) -> None:
        """All weights, or only the adapter."""
        if not self._adapter:
            self.save_merged(folder)
            return
        trained = ((name, value) for name, value in self._adapter.named_parameters() if value.requires_grad)
        state = {name: sharding.whole(value.detach()).cpu() for name, value in trained}
        if sharding.rank() == 0:
            self._adapter.save_pretrained(folder, state_dict=state, save_embedding_layers=False)

    def save_merged(self, folder: Path) -> None:
        """A plain model, in float32. An adapter's change to a weight is mostly less than one step of 16 bits."""
        save_model(self.model, self._stored_config, self.merged(torch.float32), torch.float32, folder)

    def merged(self, dtype: torch.dtype) -> NamedTensors:
        return merged_tensors(self.model, dtype)

    def adapter_tensors(self) -> NamedTensors:
        """Under the names of peft's files."""
        for name, value in self.parameters.items():
            yield f"base_model.model.{name.replace('.default.', '.')}", sharding.whole(value.detach())

    def adapter_config(self) -> Json:
        """For an engine, which wants a list of the layers' last names where peft has been given a pattern."""
        assert self._adapter
        config = self._adapter.peft_config["default"]
        targets = {name.partition(".lora_")[0].rpartition(".")[2] for name in self.parameters}
        sizes = {"r": config.r, "lora_alpha": config.lora_alpha}
        return {"peft_type": "LORA", "task_type": "CAUSAL_LM", **sizes, "target_modules": sorted(targets)}


def _require_same_adapter(saved: "PeftConfig", lora: Lora, targets: str) -> None:
    """peft would take the checkpoint's settings without a word, and the sampler is told the config's."""
    fields = saved.to_dict()
    if (fields["r"], fields["lora_alpha"]) != (lora.rank, lora.alpha):
        raise ValueError(f"the checkpoint has rank {fields['r']} and alpha {fields['lora_alpha']:g}, which must stay")
    if isinstance(fields["target_modules"], str) and fields["target_modules"] != targets:
        raise ValueError("the checkpoint has other target_modules, which must stay")


def _with_adapter(
    model: PreTrainedModel, lora: Lora, checkpoint: Path | None, frozen: set[torch.nn.Module]
) -> "PeftModel":
    """peft changes `model` in place, and returns a wrapper around it."""
    import peft

    head = model.get_output_embeddings()
    # From a list, peft skips misspelt names and adds fused experts, which we can't merge.
    targets = "|".join(map(re.escape, adapted_layers(model, lora, frozen, head)))
    try:
        if checkpoint:
            _require_same_adapter(peft.LoraConfig.from_pretrained(str(checkpoint)), lora, targets)
            adapter = peft.PeftModel.from_pretrained(model, checkpoint, is_trainable=True)
        else:
            config = peft.LoraConfig(r=lora.rank, lora_alpha=lora.alpha, target_modules=targets)
            adapter = peft.get_peft_model(model, config)
    except ValueError as error:
        raise UsageError(f"lora: {error}") from None
    tied = getattr(model.config.get_text_config(), "tie_word_embeddings", False)
    if tied and any(getattr(module, "base_layer", None) is head for module in model.modules()):
        raise UsageError("lora.target_modules: this model ties its embeddings to its head, so leave that out")
    return adapter.eval()
