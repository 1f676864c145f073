"""Tiny checkpoints of each vision-language-action family, and transitions that they have sampled."""

import importlib.util

import numpy
import safetensors.torch
import torch

from ng_core.modeling.vla.blueprint import VlaBlueprint
from ng_core.modeling.vla.loading import load_policy
from ng_core.protocol.arrays import Spaces
from ng_core.protocol.weights import WeightsReport
from trainer_server.data.table import MiniBatch

# LeRobot has an interpreter of its own, in which these tests run again.
FLOWS = ["smolvla"] if importlib.util.find_spec("lerobot") else ["pi0", "pi05"]
FAMILIES = FLOWS if "smolvla" in FLOWS else [*FLOWS, "openvla", "openvla_oft"]
SPACES = Spaces(
    state_size=6,
    state_parts={"joints": 3, "hand": 2, "grip": 1},
    images={"front": (40, 40, 3), "wrist": (24, 24, 3)},
    action_size=3,
    choices=None,
)
INSTRUCTIONS = ["Pick up the bowl", "open it", "put the café's cup on the plate"]
STATISTICS = {"mean": [0.5, -1.0, 0.25], "std": [2.0, 0.5, 1.0]}


def blueprint_of(family, **fields):
    cameras = {"base": "front"} | ({} if family == "openvla" else {"left_wrist": "wrist"})
    defaults = {"family": family, "spaces": SPACES, "cameras": cameras, "chunk_size": 2}
    if family in ("pi0", "pi05", "smolvla"):
        defaults |= {"state": ["grip", "hand"], "flow": {"steps": 3}}
    return VlaBlueprint(**defaults | fields)


def save_checkpoint(family, folder):
    """A flow predicts more actions than are played. No weight is 0, at which a new π0.5 ignores its pictures."""
    folder.mkdir(exist_ok=True)
    if family == "smolvla":
        _save_smolvla(folder)
    elif family in FLOWS:
        statistics = {f"{of}_{name}": values for of in ("state", "actions") for name, values in STATISTICS.items()}
        policy = load_policy(blueprint_of(family, new_model={}, chunk_size=4, statistics=statistics), torch.float32)
        policy.model.save_pretrained(folder)
        policy.processor.save_pretrained(folder)
    else:
        from ng_core.modeling.vla.new_model import write_new_model

        write_new_model(blueprint_of(family, new_model={}), folder)
    dice = torch.Generator().manual_seed(0)
    tensors = safetensors.torch.load_file(folder / "model.safetensors")
    moved = {name: tensor + 0.03 * torch.randn(tensor.shape, generator=dice) for name, tensor in tensors.items()}
    safetensors.torch.save_file(moved, folder / "model.safetensors", {"format": "pt"})
    return folder


def _save_smolvla(folder):
    import transformers
    from lerobot.configs import FeatureType, PolicyFeature
    from lerobot.policies.factory import make_pre_post_processors
    from lerobot.policies.smolvla.modeling_smolvla import SmolVLAConfig, SmolVLAPolicy

    name = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
    vlm = transformers.AutoConfig.from_pretrained(name)
    small = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    vlm.text_config.update(small | {"head_dim": 16, "num_key_value_heads": 2})
    vlm.vision_config.update(small | {"image_size": 64})
    vlm.save_pretrained(folder / "vlm")
    transformers.AutoProcessor.from_pretrained(name).save_pretrained(folder / "vlm")
    picture = PolicyFeature(FeatureType.VISUAL, (3, 64, 64))
    inputs = {f"observation.images.{name}": picture for name in ("base", "left_wrist")}
    config = SmolVLAConfig(
        input_features=inputs | {"observation.state": PolicyFeature(FeatureType.STATE, (3,))},
        output_features={"action": PolicyFeature(FeatureType.ACTION, (3,))},
        vlm_model_name=str(folder / "vlm"),
        num_vlm_layers=2,
        chunk_size=4,
        n_action_steps=4,
        resize_imgs_with_padding=(64, 64),
        device="cpu",
    )
    SmolVLAPolicy(config).save_pretrained(folder)
    statistics = {name: torch.tensor(values) for name, values in STATISTICS.items()}
    stats = {"observation.state": statistics, "action": statistics}
    for processor in make_pre_post_processors(config, dataset_stats=stats):
        processor.save_pretrained(folder)


def observations(count, seed=0, spaces=SPACES):
    dice = numpy.random.default_rng(seed)
    table = {f"image.{name}": dice.integers(0, 256, (count, *shape), "uint8") for name, shape in spaces.images.items()}
    table["state"] = dice.normal(0, 0.5, (count, spaces.state_size)).astype("float32")
    return table | {"instruction": numpy.resize(numpy.array(INSTRUCTIONS, object), count)}


def seen_by(policy, table, rows=slice(None)):
    return policy.inputs.select(table, rows, table["instruction"][rows].tolist())


def chance_for(policy, count, seed=0):
    return policy.draw(count, torch.Generator().manual_seed(seed))


@torch.no_grad()
def transitions(policy, count=5):
    """One mini-batch. The last chunk is half played."""
    table = observations(count)
    chosen = policy.act(seen_by(policy, table), chance_for(policy, count), explores=True)
    table |= {name: tensor.numpy() for name, tensor in chosen.items()}
    table["steps"] = numpy.array([2] * (count - 1) + [1])
    table["advantage"] = numpy.linspace(-1, 2, count, dtype="float32")
    table["target"] = numpy.ones(count, "float32")
    return [MiniBatch(table, numpy.arange(count))]


def report_of(policy):
    sizes = {"horizon": policy.horizon, "state_size": policy.inputs.state_size}
    described = policy.blueprint.model_copy(update=sizes).model_dump()
    return WeightsReport(model_name=policy.blueprint.model_name or "", version=0, blueprint=described)


@torch.no_grad()
def actions_in_own_library(family, folder, table, start):
    """Those of three steps of the ODE, with nothing of Rollmesh's. Each observation goes alone, so none is padded."""
    for row, instruction in enumerate(table["instruction"]):
        pictures = [table[f"image.{name}"][row] for name in ("front", "wrist")]
        state = table["state"][row, [5, 3, 4]]
        run = _with_lerobot if family == "smolvla" else _with_transformers
        yield run(family, folder, pictures, instruction, state, start[row : row + 1])[0, :2, :3].numpy()


def _with_transformers(family, folder, pictures, instruction, state, noise):
    import transformers

    model = getattr(transformers, f"{family.upper()}ForConditionalGeneration").from_pretrained(folder)
    processor = transformers.AutoProcessor.from_pretrained(folder)
    inputs = processor(images=[pictures], text=[instruction], state=state[None])
    normalized = model.sample_actions(**inputs, noise=noise, num_steps=3)[..., :3]
    return normalized * torch.tensor(processor.actions_std) + torch.tensor(processor.actions_mean)


def _with_lerobot(_, folder, pictures, instruction, state, noise):
    from lerobot.policies.factory import make_pre_post_processors
    from lerobot.policies.smolvla.modeling_smolvla import SmolVLAPolicy

    model = SmolVLAPolicy.from_pretrained(folder, strict=True).float()
    # It has loaded some of them into bfloat16.
    model.load_state_dict(safetensors.torch.load_file(folder / "model.safetensors"), strict=False)
    model.config.num_steps = 3
    before, after = make_pre_post_processors(model.config, folder)
    batch = {"observation.state": torch.tensor(state), "task": instruction}
    for name, picture in zip(("base", "left_wrist"), pictures, strict=True):
        batch[f"observation.images.{name}"] = torch.tensor(picture).permute(2, 0, 1) / 255
    return after(model.predict_action_chunk(before(batch), noise=noise))
