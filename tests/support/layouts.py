"""Tiny random models, saved as their makers publish them."""

from tests.support.backends import random_model

ORIGINAL_CONTEXT = 8
_SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
_IDS = {"pad_token_id": None, "bos_token_id": None, "eos_token_id": 1}
_OWN_CODE = """
from transformers import LlamaConfig, LlamaForCausalLM

class OwnConfig(LlamaConfig):
    model_type = "own"

class OwnModel(LlamaForCausalLM):
    config_class = OwnConfig
"""


def long_rope(folder, vocab_size):
    rope = {"rope_type": "longrope", "rope_theta": 100.0, "short_factor": [1.0] * 4, "long_factor": [2.0, 4, 8, 16]}
    lengths = {"max_position_embeddings": 256, "original_max_position_embeddings": ORIGINAL_CONTEXT}
    settings = {"vocab_size": vocab_size, "rope_parameters": rope, **lengths, **_IDS}
    random_model("phi3", settings).save_pretrained(folder)


def extra_layer(folder, vocab_size):
    import transformers

    experts = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    random_model("glm4_moe", {"vocab_size": vocab_size, "num_hidden_layers": 3, **experts}).save_pretrained(folder)
    config = transformers.AutoConfig.from_pretrained(folder)
    config.num_hidden_layers = 2
    config.num_nextn_predict_layers = 1
    config.save_pretrained(folder)


def vision_tower(folder, vocab_size):
    import torch
    import transformers

    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1], "mrope_interleaved": True}
    text = _SIZES | {"vocab_size": vocab_size, "num_key_value_heads": 2, "head_dim": 8, "rope_parameters": rope}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
    vision |= {"num_position_embeddings": 4, "deepstack_visual_indexes": [0]}
    config = transformers.Qwen3VLConfig(text_config=text | {"initializer_range": 0.2}, vision_config=vision)
    torch.manual_seed(0)
    transformers.Qwen3VLForConditionalGeneration(config).save_pretrained(folder)


def pickled(folder, vocab_size):
    import torch

    model = random_model("llama", {"vocab_size": vocab_size})
    model.config.save_pretrained(folder)
    torch.save(model.state_dict(), folder / "pytorch_model.bin")


def own_code(folder, vocab_size):
    model = random_model("llama", {"vocab_size": vocab_size})
    model.config.auto_map = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    model.save_pretrained(folder)
    config = folder / "config.json"
    config.write_text(config.read_text().replace('"llama"', '"own"'))
    (folder / "own.py").write_text(_OWN_CODE)


LAYOUTS = [long_rope, extra_layer, vision_tower, pickled, own_code]
