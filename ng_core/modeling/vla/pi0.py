"""π0 and π0.5, from transformers."""

from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import transformers
from torch import Tensor, nn

from ng_core.jsontext import Json, loads
from ng_core.modeling.language_model import as_checkpoint
from ng_core.modeling.shared_tensors import NamedTensors
from ng_core.modeling.vla.blueprint import VlaBlueprint
from ng_core.modeling.vla.flow import FlowPolicy, Prefix
from ng_core.modeling.vla.inputs import Observations
from ng_core.modeling.vla.statistics import check_statistics
from ng_core.protocol.errors import UsageError

_PICTURE_INPUTS = ("base", "left_wrist", "right_wrist")
_FEATURES = ("state", "actions")
_STATISTICS = [f"{of}_{name}" for of in _FEATURES for name in ("mean", "std", "q01", "q99")]
# Each way in which LeRobot normalizes that the processors know too, with its statistics.
_NORMALIZATIONS = {"MEAN_STD": ("mean", "std"), "QUANTILES": ("q01", "q99")}


def library_class(family: str, role: str) -> Any:
    return getattr(transformers, family.upper() + role)


class Pi0Policy(FlowPolicy):
    def __init__(self, blueprint: VlaBlueprint, folder: Path, dtype: torch.dtype) -> None:
        super().__init__(blueprint, folder, dtype, _PICTURE_INPUTS)
        described = loads((folder / "config.json").read_bytes())
        if (kind := described.get("model_type") or described.get("type")) != blueprint.family:
            raise ValueError(f"its config.json describes {kind or 'no model'}, not {blueprint.family}")
        if described.get("use_relative_actions"):
            raise ValueError("its actions are relative to the state, which only LeRobot's own processors undo")
        self.processor = self._load_processor(described)
        self.reserved_texts = self.processor.tokenizer.all_special_tokens
        self.require_sizes(self._size_of("state"), self._size_of("actions"))
        # Both ways to normalize are linear, so two points give the inverse.
        ends = self.processor.normalize(torch.tensor([[0.0], [1.0]], dtype=torch.float64), "actions")
        self._action_shift = ends[0].float()
        self._action_scale = (ends[1] - ends[0]).float()
        model_class = library_class(blueprint.family, "ForConditionalGeneration")
        self.model, report = model_class.from_pretrained(folder, dtype=dtype, output_loading_info=True)
        if missing := sorted(report["missing_keys"]):
            raise ValueError(f"it lacks {len(missing)} tensors, such as {missing[0]}")
        config = self.model.config
        self.processor.chunk_size = config.chunk_size
        prefix_size = config.vlm_config.text_config.hidden_size
        self.add_heads(self.model.action_out_proj, prefix_size, config.chunk_size, config.num_inference_steps)

    def processed(self, seen: Observations) -> dict[str, Tensor]:
        """Return the arguments of the model's own `sample_actions`."""
        cameras = [torch.tensor(pictures).permute(0, 3, 1, 2) for pictures in seen.images.values()]
        images = [list(of_one) for of_one in zip(*cameras, strict=True)]
        options = {"padding": "longest", "input_data_format": "channels_first"}
        inputs = self.processor(images=images, text=seen.instructions, state=seen.state, **options)
        return {name: tensor.to(self.device) for name, tensor in inputs.items()}

    def encode(self, seen: Observations) -> Prefix:
        inputs = self.processed(seen)
        mask = inputs["attention_mask"]
        core = self.model.model
        embeddings = core.embed_prefix(inputs["input_ids"], inputs["pixel_values"], inputs["pixel_attention_mask"])
        output = core.vlm(
            inputs_embeds=embeddings,
            attention_mask=mask,
            position_ids=mask.cumsum(-1) - 1,
            token_type_ids=torch.zeros_like(mask),
            use_cache=True,
        )
        # π0.5 has had its state in the prompt, so only the value takes it from here.
        state = inputs["state"] if "state" in inputs else self.processor.normalize(torch.tensor(seen.state), "state")
        return Prefix(output.cache, mask, output.last_hidden_state, state.to(self.device))

    def velocity(self, prefix: Prefix, point: Tensor, time: Tensor) -> Tensor:
        state = {} if self.processor.state_in_prompt else {"state": prefix.state}
        output = self.model(noise=point, timestep=time, attention_mask=prefix.mask, cache=prefix.cache, **state)
        # The expert has added its own keys, which the next step must not see.
        prefix.cache.crop(prefix.mask.shape[1] - prefix.cache.get_seq_length())
        return output.logits  # type: ignore[no-any-return]

    def normalized(self, actions: Tensor) -> Tensor:
        return self.processor.normalize(actions.cpu(), "actions").to(actions)  # type: ignore[no-any-return]

    def unnormalized(self, actions: Tensor) -> Tensor:
        return (actions - self._action_shift.to(actions)) / self._action_scale.to(actions)  # type: ignore[no-any-return]

    def expert(self) -> list[nn.Module]:
        return [self.model.model.dit.layers, self.model.model.dit.norm, *list(self.model.children())[1:]]

    def layers(self) -> list[nn.Module]:
        core = self.model.model
        tower = next(module for module in core.vlm.vision_tower.modules() if isinstance(module, nn.ModuleList))
        # Only the keys and values of the language model's last layer are used, and not its output.
        return [*tower, *core.vlm.language_model.layers[:-1], *core.dit.layers]

    def as_published(self, tensors: NamedTensors) -> NamedTensors:
        return as_checkpoint(self.model, tensors)

    def save_settings(self, folder: Path) -> None:
        config = type(self.model.config).from_dict(self.model.config.to_dict())
        for part in (config, config.dit_config, config.vlm_config):
            part.dtype = torch.float32
        config.vlm_config.text_config.dtype = config.vlm_config.vision_config.dtype = torch.float32
        config.save_pretrained(folder)
        self.processor.save_pretrained(folder)

    def _load_processor(self, described: Json) -> Any:
        blueprint = self.blueprint
        processor_class = library_class(blueprint.family, "Processor")
        if (self.folder / "processor_config.json").exists():
            processor = processor_class.from_pretrained(self.folder)
            stored = {}
        elif blueprint.tokenizer:
            tokenizer = transformers.AutoTokenizer.from_pretrained(blueprint.tokenizer, trust_remote_code=False)
            processor = processor_class(transformers.PI0ImageProcessor(), tokenizer)
            stored = _statistics_of_lerobot(self.folder, described)
        else:
            raise ValueError("it has no processor, so set `tokenizer`, as to google/paligemma-3b-pt-224")
        # The user's statistics of a feature replace all of the checkpoint's.
        chosen = {feature: _of(feature, blueprint.statistics) or _of(feature, stored) for feature in _FEATURES}
        known = [name for name in _STATISTICS if hasattr(processor, name)]
        if unknown := set(blueprint.statistics).union(*chosen.values()).difference(known):
            raise UsageError(f"statistics: {blueprint.family} takes {', '.join(known)}, and not {min(unknown)}")
        for feature, statistics in chosen.items():
            _apply_statistics(processor, feature, statistics)
        return processor

    def _size_of(self, feature: str) -> int:
        try:
            return len(self.processor.normalize(torch.zeros(1), feature))
        except ValueError:
            needed = f"{feature}_mean and {feature}_std"
            raise UsageError(f"the statistics of the {feature} are missing; set {needed} in `statistics`") from None


def _of(feature: str, statistics: Json) -> Json:
    return {name: numbers for name, numbers in statistics.items() if name.startswith(feature)}


def _apply_statistics(processor: Any, feature: str, statistics: Json) -> None:
    """Without any, the processor keeps its own. Either way, those that it ends with are checked."""
    in_use = {}
    for name in _STATISTICS:
        if name.startswith(feature) and hasattr(processor, name):
            if statistics:
                setattr(processor, name, statistics.get(name))
            if (numbers := getattr(processor, name)) is not None:
                in_use[name.removeprefix(f"{feature}_")] = list(map(float, numbers))
    check_statistics(feature, in_use)


def _statistics_of_lerobot(folder: Path, described: Json) -> Json:
    files = sorted(folder.glob("policy_preprocessor_step_*_normalizer_processor.safetensors"))
    stored = safetensors.torch.load_file(files[0]) if files else {}
    statistics = {}
    for ours, theirs, kind in (("state", "observation.state", "STATE"), ("actions", "action", "ACTION")):
        method = described.get("normalization_mapping", {}).get(kind)
        for name in _NORMALIZATIONS.get(method, ()):
            if f"{theirs}.{name}" in stored:
                statistics[f"{ours}_{name}"] = stored[f"{theirs}.{name}"].tolist()
    return statistics
