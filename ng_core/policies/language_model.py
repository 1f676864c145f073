"""Load a Hugging Face language model and its tokenizer."""

from typing import Any

import torch
import transformers

from ng_core.errors import UsageError


def load_language_model(name: str, device: str, dtype: str, revision: str | None = None) -> tuple[Any, Any]:
    """`auto` is the GPU in bf16 where there is one, else the CPU in fp32."""
    if device == "auto":
        device = "cuda" if torch.cuda.is_available() else "cpu"
    elif device.startswith("cuda") and not torch.cuda.is_available():
        raise UsageError(f"device is '{device}', but torch sees no GPU")
    if dtype == "auto":
        dtype = "bfloat16" if device.startswith("cuda") else "float32"
    transformers.utils.logging.disable_progress_bar()
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, revision=revision)
        if not tokenizer.chat_template:
            raise UsageError(f"'{name}' has no chat template; use an instruction-tuned model")
        model = transformers.AutoModelForCausalLM.from_pretrained(name, revision=revision, dtype=getattr(torch, dtype))
    except (OSError, ValueError) as error:
        raise UsageError(f"can't load '{name}' from a folder or from Hugging Face: {error}") from None
    return model.to(device).eval(), tokenizer
