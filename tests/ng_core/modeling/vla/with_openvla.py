"""Makes a checkpoint, or predicts with one, by a checkout of OpenVLA or OpenVLA-OFT in the versions that they pin.

Usage: with_openvla.py CHECKOUT make|predict FOLDER
"""

import json
import sys
import types
from pathlib import Path

import numpy
import torch
from PIL import Image
from tokenizers import Tokenizer

checkout, command, folder = Path(sys.argv[1]), sys.argv[2], Path(sys.argv[3])
# Their `__init__` files would import TensorFlow and the training code.
for package in ("prismatic", "prismatic.training", "prismatic.vla"):
    sys.modules[package] = types.ModuleType(package)
    sys.modules[package].__path__ = [str(checkout / package.replace(".", "/"))]

from prismatic.extern.hf.configuration_prismatic import OpenVLAConfig  # noqa: E402
from prismatic.extern.hf.modeling_prismatic import OpenVLAForActionPrediction  # noqa: E402
from prismatic.extern.hf.processing_prismatic import PrismaticImageProcessor  # noqa: E402


def make():
    """It has the real vision towers, on pictures of four patches, and a tiny Llama."""
    torch.manual_seed(0)
    text = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    statistics = {"q01": [-1, 0, -3, 0, -2, 1, 0], "q99": [2, 1, 3, 5, 0, 4, 1], "mask": [True] * 6 + [False]}
    config = OpenVLAConfig(
        vision_backbone_id="dinosiglip-vit-so-224px",
        llm_backbone_id="llama2-7b-pure",
        text_config=text | {"vocab_size": 32064, "pad_token_id": 32000, "initializer_range": 0.1},
        norm_stats={"own": {"action": statistics}},
        image_sizes=[28, 28],
        initializer_range=0.02,
    )
    model = OpenVLAForActionPrediction(config)
    with torch.no_grad():
        # A trained model gives only action tokens.
        model.language_model.lm_head.weight[:31744] = 0
        model.language_model.lm_head.weight[32000:] = 0
        for name, parameter in model.named_parameters():
            if name.endswith("scale_factor"):
                parameter.uniform_(0.05, 0.2)
    model.save_pretrained(folder, max_shard_size="2GB")
    means = [(0.485, 0.456, 0.406), (0.5, 0.5, 0.5)]
    stds = [(0.229, 0.224, 0.225), (0.5, 0.5, 0.5)]
    processor = PrismaticImageProcessor(True, "resize-naive", [(3, 28, 28)] * 2, ["bicubic"] * 2, means, stds)
    processor.save_pretrained(folder)


def predict():
    model, report = OpenVLAForActionPrediction.from_pretrained(
        folder, attn_implementation="sdpa", output_loading_info=True
    )
    assert not any(report.values()), report
    processor = PrismaticImageProcessor.from_pretrained(folder)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    asked = json.loads(sys.stdin.read())
    actions = []
    for instruction, pictures in asked:
        if len(pictures) > 1:
            model.vision_backbone.set_num_images_in_input(len(pictures))
        pixels = torch.cat([processor.apply_transform(Image.fromarray(numpy.uint8(one))) for one in pictures])[None]
        text = f"In: What action should the robot take to {instruction.lower()}?\nOut:"
        ids = torch.tensor([[*tokenizer.encode(text).ids, 29871]])
        with torch.no_grad():
            found = model.predict_action(input_ids=ids, pixel_values=pixels, attention_mask=torch.ones_like(ids))
        actions.append((found[0] if isinstance(found, tuple) else found[None]).tolist())
    print(json.dumps(actions))


{"make": make, "predict": predict}[command]()
