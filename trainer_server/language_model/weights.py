"""The model that is trained, whole or through LoRA, and the folders that it is written to."""

from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch

from ng_core.errors import UsageError
from ng_core.policies.language_model import load_language_model
from trainer_server.config import Lora


class Trainable:
    """What is trained stays in float32, because bfloat16 would round small steps away."""

    def __init__(
        self, name: str, revision: str | None, device: str, dtype: str, lora: Lora | None, checkpoint: Path | None
    ) -> None:
        source = (str(checkpoint), None) if checkpoint and not lora else (name, revision)
        self.model = load_language_model(source[0], device, dtype if lora else "float32", source[1])
        self._adapter = _with_adapter(self.model, lora, checkpoint) if lora else None
        self.parameters = {name: value for name, value in self.model.named_parameters() if value.requires_grad}

    def checkpoint_activations(self) -> None:
        self.model.activation_checkpointing_enable({"use_reentrant": False})
        # Only these modules are told that they train. Dropout would make log-probs differ from the sampler's.
        for module in self.model.modules():
            module.training = bool(getattr(module, "gradient_checkpointing", False)) and module is not self.model

    def without_adapter(self) -> AbstractContextManager[None]:
        assert self._adapter
        return self._adapter.disable_adapter()  # type: ignore[no-any-return]

    def save_trained(self, folder: Path) -> None:
        """All weights, or only the adapter."""
        (self._adapter or self.model).save_pretrained(folder)

    def save_merged(self, folder: Path, dtype: Any) -> None:
        """A plain model. LoRA is merged into copies: merging and unmerging in place would wear the base down."""
        state, copies = {}, {}
        with torch.no_grad():
            for name, tensor in self.model.state_dict().items():
                owner, wrapped, leaf = name.partition(".base_layer.")
                if wrapped and leaf == "weight":
                    merged = tensor + self.model.get_submodule(owner).get_delta_weight("default")
                    state[f"{owner}.{leaf}"] = merged.to("cpu", dtype)
                elif not (self._adapter and ".lora_" in name):
                    # Tied weights must stay one tensor.
                    if (place := (tensor.data_ptr(), tensor.shape)) not in copies:
                        copies[place] = tensor.to("cpu", dtype if tensor.is_floating_point() else tensor.dtype)
                    state[name.replace(".base_layer.", ".")] = copies[place]
        self.model.save_pretrained(folder, state_dict=state)


def _with_adapter(model: Any, lora: Lora, checkpoint: Path | None) -> Any:
    """peft changes `model` in place, and returns a wrapper around it."""
    import peft

    ends = {id(model.get_input_embeddings()), id(model.get_output_embeddings())}
    try:
        if checkpoint:
            adapter = peft.PeftModel.from_pretrained(model, checkpoint, is_trainable=True)
        else:
            config = peft.LoraConfig(r=lora.rank, lora_alpha=lora.alpha, target_modules=lora.target_modules)
            adapter = peft.get_peft_model(model, config)
    except ValueError as error:
        raise UsageError(f"lora: {error}") from None
    tied = getattr(model.config.get_text_config(), "tie_word_embeddings", False)
    if tied and any(id(getattr(module, "base_layer", None)) in ends for module in model.modules()):
        raise UsageError("lora.target_modules: this model ties its embeddings to its head, so leave both out")
    return adapter.eval()
