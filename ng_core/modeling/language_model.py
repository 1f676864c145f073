"""Load a Hugging Face language model, or only what describes it, which needs no torch."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import transformers

from ng_core.modeling.devices import choose_device
from ng_core.modeling.weights import Shapes, shapes_in
from ng_core.protocol.errors import UsageError

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class Description:
    tokenizer: Any
    end_tokens: frozenset[int]
    vocabulary_size: int
    context_length: int
    tied_embeddings: bool


def describe(name: str, revision: str | None = None) -> Description:
    with _loading(name):
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, revision=revision)
        config = transformers.AutoConfig.from_pretrained(name, revision=revision).get_text_config()
    ends = [tokenizer.eos_token_id, getattr(config, "eos_token_id", None)]
    with contextlib.suppress(OSError):  # The file is optional.
        ends.append(transformers.GenerationConfig.from_pretrained(name, revision=revision).eos_token_id)
    return Description(
        tokenizer,
        frozenset(id for end in ends for id in (end if isinstance(end, list) else [end]) if id is not None),
        config.vocab_size,
        getattr(config, "max_position_embeddings", None) or tokenizer.model_max_length,
        getattr(config, "tie_word_embeddings", False),
    )


def weight_shapes(name: str, revision: str | None = None) -> Shapes:
    """From the model's folder or the download cache, else from the Hub, which sends only the files' headers."""
    import huggingface_hub

    if Path(name).is_dir():
        return shapes_in(Path(name))
    if isinstance(cached := huggingface_hub.try_to_load_from_cache(name, "config.json", revision=revision), str):
        with contextlib.suppress(ValueError):
            return shapes_in(Path(cached).parent)
    files = huggingface_hub.get_safetensors_metadata(name, revision=revision).files_metadata.values()
    return {tensor: list(info.shape) for file in files for tensor, info in file.tensors.items()}


def load_language_model(name: str, device: str, dtype: str, revision: str | None = None) -> Any:
    import torch

    device, dtype = choose_device(device, dtype)
    transformers.utils.logging.disable_progress_bar()
    with _loading(name):
        model = transformers.AutoModelForCausalLM.from_pretrained(name, revision=revision, dtype=getattr(torch, dtype))
    return model.to(device).eval()


def decoder_layers(model: Any) -> list[Any]:
    from transformers.modeling_layers import GradientCheckpointingLayer

    return [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]


def distinct_state(model: Any) -> dict[str, "torch.Tensor"]:
    """Its state dict, in which tied weights stand only under their first name."""
    first_names: dict[int, str] = {}
    state = model.state_dict(keep_vars=True)
    return {name: tensor for name, tensor in state.items() if first_names.setdefault(id(tensor), name) == name}


@contextlib.contextmanager
def _loading(name: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        raise UsageError(f"can't load '{name}' from a folder or from Hugging Face: {error}") from None
