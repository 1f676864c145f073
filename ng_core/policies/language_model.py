"""Load a Hugging Face language model, or only what describes it, which needs no torch."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import transformers

from ng_core.errors import UsageError
from ng_core.policies.weights import Shapes, shapes_in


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
    """`auto` is the GPU in bf16 where there is one, else the CPU in fp32."""
    import torch

    if device == "auto":
        device = "cuda" if torch.cuda.is_available() else "cpu"
    elif device.startswith("cuda") and not torch.cuda.is_available():
        raise UsageError(f"device is '{device}', but torch sees no GPU")
    if dtype == "auto":
        dtype = "bfloat16" if device.startswith("cuda") else "float32"
    transformers.utils.logging.disable_progress_bar()
    with _loading(name):
        model = transformers.AutoModelForCausalLM.from_pretrained(name, revision=revision, dtype=getattr(torch, dtype))
    return model.to(device).eval()


@contextlib.contextmanager
def _loading(name: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        raise UsageError(f"can't load '{name}' from a folder or from Hugging Face: {error}") from None
