"""Small checkpoints with random weights, in the formats of the published ones."""

from pathlib import Path

import safetensors.torch
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from ng_core.jsontext import Json, dumps
from ng_core.modeling.vla.blueprint import NewModel, VlaBlueprint
from ng_core.modeling.vla.inputs import InputMap
from ng_core.modeling.vla.pi0 import library_class

_HEADS = 4
_PATCH = 8
_BINS = 16


def write_new_model(blueprint: VlaBlueprint, folder: Path) -> None:
    """The same blueprint gives the same weights. Actions and states are taken to lie between -1 and 1."""
    assert blueprint.new_model
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        write = _write_pi0 if blueprint.is_flow else _write_openvla
        write(blueprint, blueprint.new_model, folder)


def _write_pi0(blueprint: VlaBlueprint, size: NewModel, folder: Path) -> None:
    states = InputMap(blueprint, list(blueprint.cameras)).state_size
    actions = blueprint.spaces.action_size
    side = size.image_size
    pictures = transformers.PI0ImageProcessor(
        size={"max_height": side, "max_width": side},
        pad_size={"height": side, "width": side},
        image_seq_length=(side // _PATCH) ** 2,
    )
    words = _tokenizer([*size.words, "Task: ", ", State:", ";\nAction: "], ["<pad>", "<bos>"])
    processor = library_class(blueprint.family, "Processor")(
        pictures,
        transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", bos_token="<bos>"),
        state_mean=[0.0] * states,
        state_std=[1.0] * states,
        actions_mean=[0.0] * actions,
        actions_std=[1.0] * actions,
        max_state_dim=max(states, actions),
        chunk_size=blueprint.chunk_size,
    )
    gemma = _layers(size) | {"model_type": "gemma", "head_dim": size.hidden_size // _HEADS}
    gemma["vocab_size"] = len(processor.tokenizer)
    tower = {"num_hidden_layers": 1, "image_size": side, "patch_size": _PATCH, "vision_use_head": False}
    vlm = {
        "model_type": "paligemma",
        "text_config": dict(gemma),
        "vision_config": _layers(size) | {"model_type": "siglip_vision_model", **tower},
        "projection_dim": size.hidden_size,
        "hidden_size": size.hidden_size,
        "image_token_id": processor.image_token_id,
    }
    padding = {"max_action_dim": processor.max_state_dim}
    if not processor.state_in_prompt:
        padding["max_state_dim"] = processor.max_state_dim
    config = library_class(blueprint.family, "Config")(
        vlm_config=vlm, dit_config=dict(gemma), chunk_size=blueprint.chunk_size, **padding
    )
    library_class(blueprint.family, "ForConditionalGeneration")(config).save_pretrained(folder)
    processor.save_pretrained(folder)


def _write_openvla(blueprint: VlaBlueprint, size: NewModel, folder: Path) -> None:
    from ng_core.modeling.vla import openvla, prismatic  # They need timm, which π0 does not.

    words = _tokenizer([*size.words, *openvla.QUESTION, openvla.SPACE], ["<s>", openvla.END])
    words.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", words.token_to_id("<s>"))])
    words.save(str(folder / "tokenizer.json"))
    actions = blueprint.spaces.action_size
    config = {
        "model_type": "openvla",
        "vision_backbone_id": "dinosiglip-vit-so-224px",
        "llm_backbone_id": "llama2-7b-pure",
        "timm_model_ids": ["test_vit", "test_vit"],
        "timm_override_act_layers": [None, None],
        "image_sizes": [size.image_size] * 2,
        "text_config": _layers(size) | {"model_type": "llama", "vocab_size": words.get_vocab_size() + _BINS},
        "pad_to_multiple_of": 0,
        "n_action_bins": _BINS,
        "norm_stats": {"new": {"action": {"q01": [-1.0] * actions, "q99": [1.0] * actions}}},
    }
    pictures = {
        "use_fused_vision_backbone": True,
        "image_resize_strategy": "resize-naive",
        "interpolations": ["bicubic"] * 2,
        "input_sizes": [[3, size.image_size, size.image_size]] * 2,
        "means": [[0.0] * 3] * 2,
        "stds": [[0.25] * 3] * 2,
    }
    (folder / "config.json").write_bytes(dumps(config))
    (folder / "preprocessor_config.json").write_bytes(dumps(pictures))
    model = prismatic.Prismatic(config)
    # With the usual, smaller weights, it would take long to notice its pictures and where things are in them.
    for name, parameter in model.named_parameters():
        if name.endswith("pos_embed"):
            torch.nn.init.normal_(parameter, std=0.5)
        elif name.startswith("projector") and parameter.dim() == 2:
            torch.nn.init.kaiming_normal_(parameter)
    tensors = prismatic.as_published(iter(model.state_dict().items()))
    safetensors.torch.save_file(dict(tensors), folder / "model.safetensors", {"format": "pt"})


def _layers(size: NewModel) -> Json:
    return {
        "hidden_size": size.hidden_size,
        "intermediate_size": 2 * size.hidden_size,
        "num_hidden_layers": size.layers,
        "num_attention_heads": _HEADS,
        "num_key_value_heads": _HEADS,
        # The usual 0.02 suits far wider layers.
        "initializer_range": size.hidden_size**-0.5,
    }


def _tokenizer(words: list[str], special: list[str]) -> Tokenizer:
    pieces = [*special, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({piece: number for number, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(special)
    tokenizer.add_tokens(words)
    return tokenizer
