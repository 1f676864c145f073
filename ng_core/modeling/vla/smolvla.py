"""SmolVLA, from LeRobot."""

import shutil
from pathlib import Path

import torch
from lerobot.configs import PreTrainedConfig
from lerobot.policies.common.vla_utils import make_att_2d_masks
from lerobot.policies.factory import make_pre_post_processors
from lerobot.policies.smolvla.modeling_smolvla import SmolVLAPolicy
from lerobot.processor import NormalizerProcessorStep, RenameObservationsProcessorStep
from torch import Tensor, nn

from ng_core.jsontext import Json
from ng_core.modeling.vla.blueprint import VlaBlueprint
from ng_core.modeling.vla.flow import FlowPolicy, Prefix
from ng_core.modeling.vla.inputs import Observations
from ng_core.modeling.vla.policy import cast_parameters

_IMAGES = "observation.images."
_STATE = "observation.state"


class SmolVlaPolicy(FlowPolicy):
    def __init__(self, blueprint: VlaBlueprint, folder: Path, dtype: torch.dtype) -> None:
        config = PreTrainedConfig.from_pretrained(folder, trust_remote_code=False)
        if config.type != "smolvla":
            raise ValueError(f"its config.json describes {config.type}, not smolvla")
        if config.adapt_to_pi_aloha or config.rtc_config:
            raise ValueError("it sets adapt_to_pi_aloha or rtc_config, which change its actions after the flow")
        self._features = {key.removeprefix(_IMAGES): key for key in config.image_features if ".empty_camera" not in key}
        super().__init__(blueprint, folder, dtype, list(self._features))
        self._load_processors(config)
        config.device = "cpu"
        # The checkpoint has all weights, so those of the plain vision-language model need not be downloaded.
        config.load_vlm_weights = False
        config.compile_model = False
        config.use_cache = True
        self.model = SmolVLAPolicy(config)
        # It makes some of its weights in bfloat16, which would round those that are loaded.
        cast_parameters(self.model, torch.float32)
        self.model._load_weight_files(self.model, self.model._resolve_weight_files(str(folder)), "cpu", strict=True)
        cast_parameters(self.model, dtype)
        core = self.model.model
        self.reserved_texts = core.vlm_with_expert.processor.tokenizer.all_special_tokens
        self.add_heads(core.action_out_proj, core.state_proj.out_features, config.chunk_size, config.num_steps)

    def processed(self, seen: Observations) -> Json:
        """Return the argument of the model's own `predict_action_chunk`."""
        batch: Json = {_STATE: torch.tensor(seen.state), "task": seen.instructions}
        for name, pictures in seen.images.items():
            batch[self._features[name]] = torch.tensor(pictures).permute(0, 3, 1, 2) / 255
        done = self._preprocess(batch)
        return {name: value.to(self.device) for name, value in done.items() if isinstance(value, Tensor)}

    def encode(self, seen: Observations) -> Prefix:
        batch = self.processed(seen)
        core = self.model.model
        state = self.model.prepare_state(batch)
        text = (batch["observation.language.tokens"], batch["observation.language.attention_mask"])
        embeddings, mask, blocks = core.embed_prefix(*self.model.prepare_images(batch), *text, state=state)
        [hidden, _], cache = core.vlm_with_expert.forward(
            attention_mask=make_att_2d_masks(mask, blocks),
            position_ids=mask.cumsum(1) - 1,
            inputs_embeds=[embeddings, None],
            use_cache=True,
        )
        return Prefix(cache, mask, hidden, state)

    def velocity(self, prefix: Prefix, point: Tensor, time: Tensor) -> Tensor:
        return self.model.model.denoise_step(prefix.mask, prefix.cache, point, time)  # type: ignore[no-any-return]

    def normalized(self, actions: Tensor) -> Tensor:
        return self._normalizer({"action": actions.cpu()})["action"].to(actions)  # type: ignore[no-any-return]

    def unnormalized(self, actions: Tensor) -> Tensor:
        return self._postprocess(actions.cpu()).to(actions)  # type: ignore[no-any-return]

    def expert(self) -> list[nn.Module]:
        core = self.model.model
        projections = [module for name, module in core.named_children() if name.startswith("action_")]
        return [core.vlm_with_expert.lm_expert, *projections]

    def save_settings(self, folder: Path) -> None:
        self.copy_files(folder, "config.json", "policy_p*processor*")
        if (tokenizer := self.folder / "tokenizer").is_dir():
            shutil.copytree(tokenizer, folder / tokenizer.name, copy_function=shutil.copyfile)

    def _load_processors(self, config: PreTrainedConfig) -> None:
        on_cpu = {"device_processor": {"device": "cpu"}}
        self._preprocess, self._postprocess = make_pre_post_processors(
            config, self.folder, preprocessor_overrides=on_cpu, postprocessor_overrides=on_cpu
        )
        steps = self._preprocess.steps
        # Our `cameras` has given the pictures the model's own names already.
        self._preprocess.steps = [step for step in steps if not isinstance(step, RenameObservationsProcessorStep)]
        normalizer = next((step for step in steps if isinstance(step, NormalizerProcessorStep)), None)
        stored = normalizer.state_dict() if normalizer else {}
        sizes = {name.rpartition(".")[0]: len(value) for name, value in stored.items() if name.endswith(".mean")}
        # Without them, LeRobot would pass the numbers on as they are.
        if missing := {_STATE, "action"} - sizes.keys():
            raise ValueError(f"its processor has no statistics of {min(missing)}")
        assert normalizer
        self._normalizer = normalizer
        self.require_sizes(sizes[_STATE], sizes["action"])
