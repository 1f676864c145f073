"""From a blueprint to a policy, with the weights that a run has trained on top of it."""

import hashlib
import tempfile
from collections.abc import Callable, Collection
from pathlib import Path

import safetensors.torch
import torch
import transformers
from packaging.version import Version
from pydantic import BaseModel

from ng_core.modeling.vla.blueprint import VlaBlueprint
from ng_core.modeling.vla.policy import VlaPolicy
from ng_core.modeling.weight_files import check_finite, shapes_in
from ng_core.protocol.errors import UsageError

# In `final/`. The model's library must not find it among the weights.
HEADS = Path("rollmesh/heads.safetensors")


class LoraSettings(BaseModel, defer_build=True):
    rank: int
    alpha: float
    # The whole names of the adapted layers, within the library's model.
    layers: list[str]


class Basis(BaseModel, defer_build=True):
    """What trained tensors rest on. With anything else they would load, and act wrongly."""

    untrained_weights: str
    action_statistics: list[float]
    chunk_size: int

    @classmethod
    def of(cls, policy: VlaPolicy, trained: Collection[str]) -> "Basis":
        """The digest is of each tensor's first numbers, and the same in float32 and bfloat16."""
        digest = hashlib.sha256()
        for name, parameter in policy.named_parameters():
            if name not in trained:
                digest.update(parameter.detach().flatten()[:4096].bfloat16().float().cpu().numpy().data)
        ends = policy.unnormalized(torch.arange(2.0)[:, None, None].repeat(1, 1, policy.blueprint.spaces.action_size))
        return cls(
            untrained_weights=digest.hexdigest(), action_statistics=ends.flatten().tolist(), chunk_size=policy.horizon
        )


class Trained(BaseModel, defer_build=True):
    """The `config.json` beside the tensors that a run trains, in a checkpoint or a push."""

    trained_vla: str
    lora: LoraSettings | None
    basis: Basis

    @classmethod
    def read(cls, folder: Path, family: str) -> "Trained":
        try:
            trained = cls.model_validate_json((folder / "config.json").read_bytes())
        except (OSError, ValueError):
            raise ValueError(f"{folder} is no checkpoint of a run on a vla_model") from None
        if trained.trained_vla != family:
            raise ValueError(f"{folder} was trained from {trained.trained_vla}, not {family}")
        return trained


def load_policy(blueprint: VlaBlueprint, dtype: torch.dtype) -> VlaPolicy:
    """It is on the CPU, and nothing in it requires a gradient."""
    transformers.logging.disable_progress_bar()
    name = blueprint.model_name
    scratch = tempfile.TemporaryDirectory() if name is None else None
    try:
        folder = Path(scratch.name) if scratch else _downloaded(str(name), blueprint.revision)
        if scratch:
            from ng_core.modeling.vla.new_model import write_new_model

            write_new_model(blueprint, folder)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            policy = _class_of(blueprint)(blueprint, folder, dtype)
        if (folder / HEADS).exists():
            policy.heads.load_state_dict(safetensors.torch.load_file(folder / HEADS))
    except UsageError:
        raise
    except Exception as error:  # The libraries' errors have no common class.
        cause = error if type(error) is ValueError else f"{type(error).__name__}: {error}"
        raise UsageError(f"can't load {name or 'the new model'}: {cause}") from None
    # A new model's folder lasts as long as its policy.
    vars(policy)["scratch"] = scratch
    # Never in training mode: dropout would set the sampler and the trainer apart.
    return policy.eval().requires_grad_(False)


def add_lora(policy: VlaPolicy, lora: LoraSettings) -> None:
    import peft

    config = peft.LoraConfig(r=lora.rank, lora_alpha=lora.alpha, target_modules=lora.layers)
    peft.inject_adapter_in_model(config, policy.model)
    policy.eval()


def load_trained(policy: VlaPolicy, folder: Path) -> None:
    """The policy must have the folder's adapter, if there is one. Nothing changes unless all of it fits."""
    parameters = dict(policy.named_parameters())
    for name, shape in shapes_in(folder).items():
        if name not in parameters or list(parameters[name].shape) != shape:
            raise ValueError(f"the model has no {name} of the shape {shape}, as {folder} has")
    for file in folder.glob("*.safetensors"):
        for name, tensor in safetensors.torch.load_file(file).items():
            parameters[name].data.copy_(tensor)


def load_with_trained(blueprint: VlaBlueprint, dtype: torch.dtype, folder: Path) -> VlaPolicy:
    trained = Trained.read(folder, blueprint.family)
    check_finite(folder)
    policy = load_policy(blueprint, dtype)
    if trained.lora:
        add_lora(policy, trained.lora)
    load_trained(policy, folder)
    found = Basis.of(policy, shapes_in(folder))
    # float16 has rounded the weights in a way of its own.
    for name, value in found.model_dump(exclude={"untrained_weights"} if dtype == torch.float16 else None).items():
        if value != getattr(trained.basis, name):
            problem = f"{folder} was trained on a model with other {name.replace('_', ' ')}, or has lost tensors"
            raise ValueError(f"{problem}. Give the policy the model_name and the other fields that its run had")
    return policy.requires_grad_(False)


def _downloaded(name: str, revision: str | None) -> Path:
    if (folder := Path(name).expanduser()).is_dir():
        if b'"trained_vla"' in (folder / "config.json").read_bytes():
            raise ValueError("it holds only what a run trained. Name it in `weights`, and that run's model here")
        return folder
    if name.count("/") != 1 or name.startswith(("/", ".", "~")):
        raise ValueError("there is no such folder")
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(name, revision=revision))


def _class_of(blueprint: VlaBlueprint) -> Callable[[VlaBlueprint, Path, torch.dtype], VlaPolicy]:
    """Each needs libraries that the others do not."""
    if blueprint.family == "smolvla":
        from ng_core.modeling.vla.smolvla import SmolVlaPolicy

        return SmolVlaPolicy
    if Version(transformers.__version__) < Version("5.27"):
        raise UsageError(f"{blueprint.family} needs transformers 5.27 or newer, and this is {transformers.__version__}")
    if blueprint.is_flow:
        from ng_core.modeling.vla.pi0 import Pi0Policy

        return Pi0Policy
    from ng_core.modeling.vla.openvla import OpenVlaPolicy

    return OpenVlaPolicy
