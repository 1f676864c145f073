"""Load a Hugging Face language model, or only what describes it, which needs no torch."""

import contextlib
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Any

import huggingface_hub
import transformers
from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError, RemoteEntryNotFoundError
from pydantic import BaseModel, StrictInt, ValidationError

from ng_core.jsontext import Json, loads
from ng_core.modeling.devices import choose_device
from ng_core.modeling.source import ModelSource
from ng_core.modeling.vision.families import VISION_FAMILIES, modules_of_tower
from ng_core.modeling.weights import Shapes
from ng_core.protocol.errors import UsageError

if TYPE_CHECKING:
    import torch
    from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

    from ng_core.modeling.shared_tensors import NamedTensors

_GENERATION_CONFIG = "generation_config.json"


@dataclass(frozen=True)
class Description:
    tokenizer: "PreTrainedTokenizerBase"
    end_tokens: frozenset[int]
    vocabulary_size: int
    context_length: int
    tied_embeddings: bool
    layers: int | None


class _GenerationConfig(BaseModel):
    eos_token_id: StrictInt | list[StrictInt] | None = None


def describe(source: ModelSource) -> Description:
    with loading(source):
        config = config_of(source).get_text_config()
        tokenizer = transformers.AutoTokenizer.from_pretrained(source.model_name, **hub_options(source))
        ends = [tokenizer.eos_token_id, getattr(config, "eos_token_id", None), _generation_end_tokens(source)]
        tokenizer.chat_template = source.chat_template or tokenizer.chat_template or _processors_template(source)
    return Description(
        tokenizer,
        frozenset(id for end in ends for id in (end if isinstance(end, list) else [end]) if id is not None),
        config.vocab_size,
        getattr(config, "max_position_embeddings", None) or tokenizer.model_max_length,
        getattr(config, "tie_word_embeddings", False),
        getattr(config, "num_hidden_layers", None),
    )


def load_language_model(source: ModelSource, device: str, dtype: str) -> "PreTrainedModel":
    import torch

    device, dtype = choose_device(device, dtype)
    transformers.utils.logging.disable_progress_bar()
    with loading(source):
        config = config_of(source)
        _fix_rope_factors(config.get_text_config(), source.context_length)
        options = hub_options(source) | {"config": config, "dtype": getattr(torch, dtype)}
        model = _model_class(config).from_pretrained(source.model_name, **options)
    return model.to(device).eval()


def empty_language_model(source: ModelSource, dtype: str) -> "PreTrainedModel":
    """Return what `load_language_model` would, on the meta device and without reading a weight."""
    import torch

    transformers.utils.logging.disable_progress_bar()
    with loading(source):
        config = config_of(source)
        _fix_rope_factors(config.get_text_config(), source.context_length)
        options = {"dtype": getattr(torch, dtype), "trust_remote_code": source.trust_remote_code}
        if source.trust_remote_code and source.revision and getattr(config, "auto_map", None):
            options["revision"] = source.revision
        with torch.device("meta"):
            model = _model_class(config).from_config(config, **options)
        if file := optional_file(source, _GENERATION_CONFIG):
            model.generation_config = transformers.GenerationConfig.from_pretrained(file.parent)
    return model.eval()


def decoder_layers(model: "PreTrainedModel") -> list["torch.nn.Module"]:
    from transformers.modeling_layers import GradientCheckpointingLayer

    tower = modules_of_tower(model)
    return [layer for layer in model.modules() if isinstance(layer, GradientCheckpointingLayer) and layer not in tower]


def distinct_state(model: "PreTrainedModel") -> dict[str, "torch.Tensor"]:
    """Its state dict, in which tied weights stand only under their first name."""
    first_names: dict[int, str] = {}
    state = model.state_dict(keep_vars=True)
    return {name: tensor for name, tensor in state.items() if first_names.setdefault(id(tensor), name) == name}


def as_checkpoint(model: "PreTrainedModel", tensors: "NamedTensors") -> "NamedTensors":
    """From the module's names to those of its files, where experts stand one by one. One layer is held at a time."""
    from transformers.core_model_loading import revert_weight_conversion

    for _, layer in groupby(tensors, lambda named: re.findall(r"\.\d+\.", named[0])[:1]):
        yield from revert_weight_conversion(model, dict(layer)).items()


def checkpoint_layout(model: "PreTrainedModel") -> Callable[[], Shapes]:
    """What gives the tensors that saving the model would write, whatever adapter it has by then."""
    from transformers.core_model_loading import revert_weight_conversion

    state = {name: tensor.detach().to("meta") for name, tensor in distinct_state(model).items()}
    return lambda: {name: list(tensor.shape) for name, tensor in revert_weight_conversion(model, dict(state)).items()}


def hub_options(source: ModelSource) -> Json:
    # Left unset, transformers would ask on the terminal whether to run the model's code.
    return {"revision": source.revision, "trust_remote_code": source.trust_remote_code}


def config_of(source: ModelSource) -> "PreTrainedConfig":
    return transformers.AutoConfig.from_pretrained(source.model_name, **hub_options(source))


def _model_class(config: "PreTrainedConfig") -> Any:
    """Some models with a vision tower, such as Qwen3-VL, have no class without it."""
    is_causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    if not is_causal and type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def _fix_rope_factors(config: "PreTrainedConfig", context_length: int | None) -> None:
    """LongRoPE turns to its long factors once any position in a batch is high, which moves every other sequence.

    As in vLLM, a context that can reach that far has the long ones throughout.
    """
    parameters = getattr(config, "rope_parameters", None) or {}
    # They are one set, or one for each type of layer.
    for rope in (parameters, *parameters.values()):
        if not (isinstance(rope, dict) and rope.get("rope_type") == "longrope"):
            continue
        if (context_length or config.max_position_embeddings) > rope["original_max_position_embeddings"]:
            rope |= {f"short_{kind}": rope[f"long_{kind}"] for kind in ("factor", "mscale") if f"long_{kind}" in rope}


def _processors_template(source: ModelSource) -> str | None:
    """A model that sees may keep its chat template with its processor alone."""
    if config_of(source).model_type not in VISION_FAMILIES:
        return None
    file = optional_file(source, "chat_template.json")
    return loads(file.read_bytes()).get("chat_template") if file else None


def _generation_end_tokens(source: ModelSource) -> int | list[int] | None:
    if (file := optional_file(source, _GENERATION_CONFIG)) is None:
        return None
    try:
        return _GenerationConfig.model_validate_json(file.read_bytes()).eos_token_id
    except ValidationError as error:
        raise ValueError(f"its {_GENERATION_CONFIG} is malformed: {error.errors()[0]['msg']}") from None


def optional_file(source: ModelSource, name: str) -> Path | None:
    """None only if the model has no such file. transformers says the same of one that it could not fetch."""
    if Path(source.model_name).is_dir():
        return path if os.path.lexists(path := Path(source.model_name, name)) else None
    try:
        return Path(huggingface_hub.hf_hub_download(source.model_name, name, revision=source.revision))
    except RemoteEntryNotFoundError:
        return None
    except LocalEntryNotFoundError as error:
        # A mirror says only 404, without the Hub's header that names what is missing.
        if isinstance(error.__cause__, HfHubHTTPError) and error.__cause__.response.status_code == 404:
            return None
        # The cache remembers which files the Hub did not have, and offline it is all that there is.
        is_known = huggingface_hub.try_to_load_from_cache(source.model_name, name, revision=source.revision)
        if is_known or huggingface_hub.is_offline_mode():
            return None
        raise OSError(f"its {name} could not be fetched: {error.__cause__ or error}") from None


@contextlib.contextmanager
def loading(source: ModelSource) -> Iterator[None]:
    name = source.model_name
    try:
        yield
    except (OSError, ValueError) as error:
        if "trust_remote_code" in str(error) and not source.trust_remote_code:
            advice = "If you trust it, set trust_remote_code: true on the model server"
            raise UsageError(
                f"'{name}' comes with code of its own, which would run on this machine. {advice}"
            ) from None
        raise UsageError(f"can't load '{name}' from a folder or from Hugging Face: {error}") from None
