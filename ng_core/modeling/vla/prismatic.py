"""The network of OpenVLA and OpenVLA-OFT, made of timm's and transformers' parts under the published names."""

from pathlib import Path
from typing import Any

import timm
import torch
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedModel

from ng_core.jsontext import Json
from ng_core.modeling.shared_tensors import NamedTensors
from ng_core.modeling.source import ModelSource
from ng_core.modeling.stored_tensors import stored_tensors
from ng_core.modeling.weights import check_shapes

_TOWERS = ("featurizer", "fused_featurizer")


class Prismatic(nn.Module):
    """Two vision towers, whose features are joined by channel and projected into a language model."""

    def __init__(self, config: Json) -> None:
        super().__init__()
        if len(config["timm_model_ids"]) != len(_TOWERS):
            raise ValueError("it has one vision tower, and OpenVLA has two")
        self.vision_backbone = nn.ModuleDict()
        of_towers = (config["timm_model_ids"], config["image_sizes"], config["timm_override_act_layers"])
        for name, model_id, size, activation in zip(_TOWERS, *of_towers, strict=True):
            # timm would read any other name as a place to download from.
            if not timm.is_model(model_id):
                raise ValueError(f"timm has no model '{model_id}'")
            self.vision_backbone[name] = timm.create_model(model_id, num_classes=0, img_size=size, act_layer=activation)
        text_config = AutoConfig.for_model(**config["text_config"])
        self.language_model: PreTrainedModel = AutoModelForCausalLM.from_config(text_config, dtype=torch.float32)
        seen = sum(tower.embed_dim for tower in self._towers())
        hidden = text_config.hidden_size
        layers = {
            "fc1": nn.Linear(seen, 4 * seen),
            "fc2": nn.Linear(4 * seen, hidden),
            "fc3": nn.Linear(hidden, hidden),
        }
        self.projector = nn.ModuleDict(layers)

    @classmethod
    def load(cls, config: Json, folder: Path, dtype: torch.dtype) -> "Prismatic":
        with torch.device("meta"):
            model = cls(config)
        stored = stored_tensors(ModelSource(str(folder)))
        empty = model.state_dict()
        expected = {name: list(tensor.shape) for name, tensor in as_published(iter(empty.items()))}
        check_shapes({name: list(tensor.shape) for name, tensor in stored.items()}, expected, False, "its files")
        names = zip(empty, expected, strict=True)
        model.load_state_dict({ours: stored[theirs][...].to(dtype, copy=True) for ours, theirs in names}, assign=True)
        # Its frequencies are in no file.
        text_model = model.language_model.model
        text_model.rotary_emb = type(text_model.rotary_emb)(text_model.config)
        return model

    def patches(self, pixels: list[Tensor]) -> Tensor:
        """Take [picture, 3, height, width] for each tower, and return [picture, patch, hidden]."""
        features = [
            tower.forward_intermediates(own, [-2], stop_early=True, output_fmt="NLC", intermediates_only=True)[0]
            for tower, own in zip(self._towers(), pixels, strict=True)
        ]
        hidden = nn.functional.gelu(self.projector["fc1"](torch.cat(features, 2)))
        return self.projector["fc3"](nn.functional.gelu(self.projector["fc2"](hidden)))  # type: ignore[no-any-return]

    def used_layers(self) -> list[nn.Module]:
        blocks = [block for tower in self._towers() for block in tower.blocks[:-1]]
        return [*blocks, *self.language_model.model.layers]

    def _towers(self) -> list[Any]:
        return list(self.vision_backbone.values())


def as_published(tensors: NamedTensors) -> NamedTensors:
    for name, tensor in tensors:
        yield name.removesuffix("gamma") + "scale_factor" if name.endswith(".gamma") else name, tensor
