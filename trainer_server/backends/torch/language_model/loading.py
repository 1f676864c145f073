"""Loading a model of which no rank ever holds more than its own share and one layer."""

import contextlib
import math
import os
from collections.abc import Iterable, Iterator

import torch
import torch.distributed as dist
from torch.nn import Module, Parameter
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers import PreTrainedModel

from ng_core.modeling.language_model import decoder_layers, empty_language_model, load_language_model, loading
from ng_core.modeling.source import ModelSource
from ng_core.modeling.stored_tensors import stored_tensors
from trainer_server.distributed import sharding


class LoadedModel:
    """A model between its files and FSDP2.

    On several ranks, each keeps some rows of the layers' weights aside. The weights themselves are hollow: they have
    their shape, type and device, so that peft can wrap them, but no memory. All ranks must call the same methods.
    """

    def __init__(self, source: ModelSource, device: torch.device, dtype: str) -> None:
        self._device = device
        self._rows: dict[Parameter, torch.Tensor] = {}
        if sharding.count() == 1:
            self.model = load_language_model(source, str(device), dtype)
            return
        self.model = self._load_hollow(source, dtype).to(device).eval()
        in_layers = {parameter for layer in decoder_layers(self.model) for parameter in layer.parameters()}
        self._fill_for_good([parameter for parameter in self.model.parameters() if parameter not in in_layers])

    def parameters(self) -> Iterator[torch.Tensor]:
        """Yield each one whole."""
        return (self._whole(value) if value in self._rows else value for value in self.model.parameters())

    @contextlib.contextmanager
    def runnable(self) -> Iterator[None]:
        """Meanwhile each layer is whole during its own forward pass."""

        def fill(layer: Module, *_: object) -> None:
            for parameter in self._hollow_among(layer.parameters()):
                parameter.data = self._whole(parameter)

        def empty(layer: Module, *_: object) -> None:
            for parameter in self._hollow_among(layer.parameters()):
                parameter.data = self._hollow_like(parameter)

        with contextlib.ExitStack() as hooks:
            for layer in decoder_layers(self.model):
                hooks.enter_context(layer.register_forward_pre_hook(fill))
                hooks.enter_context(layer.register_forward_hook(empty, always_call=True))
            yield

    def whole_layers(self) -> Iterator[Module]:
        """Yield each layer whole, from the last. The caller shards one before it takes the next."""
        for layer in reversed(decoder_layers(self.model)):
            self._fill_for_good(layer.parameters())
            yield layer

    def _load_hollow(self, source: ModelSource, dtype: str) -> PreTrainedModel:
        """transformers renames and fuses the files' tensors, and each is hollowed as it is put into its module."""
        empty = empty_language_model(source, dtype)
        vocabulary_size = empty.config.get_text_config().vocab_size

        def keep_rows(module: Module, name: str, parameter: Parameter) -> Parameter | None:
            is_loaded = getattr(parameter, "_is_hf_initialized", False) and not parameter.is_meta
            # transformers compares the embeddings with the head, to see whether they are tied.
            if not is_loaded or parameter in self._rows or parameter.dim() < 2 or len(parameter) == vocabulary_size:
                return None
            size = math.ceil(len(parameter) / sharding.count())
            own = parameter.detach()[sharding.rank() * size :][:size]
            rows = own.new_zeros(size, *own.shape[1:], device=self._device)
            rows[: len(own)] = own
            parameter.data = self._hollow_like(parameter)
            self._rows[parameter] = rows
            return parameter

        tensors = stored_tensors(source)
        # Otherwise transformers' threads would read ahead without limit.
        os.environ["HF_DEACTIVATE_ASYNC_LOAD"] = "1"
        # torch's annotation leaves out that such a hook may return a replacement.
        with loading(source), register_module_parameter_registration_hook(keep_rows):  # type: ignore[arg-type]
            model = type(empty).from_pretrained(
                None,
                config=empty.config,
                generation_config=empty.generation_config,
                state_dict=tensors,
                dtype=getattr(torch, dtype),
            )
        # peft notes it in an adapter's config.
        model.name_or_path = model.config.name_or_path = source.model_name
        return model

    def _fill_for_good(self, parameters: Iterable[Parameter]) -> None:
        for parameter in self._hollow_among(parameters):
            parameter.data = self._whole(parameter)
            del self._rows[parameter]

    def _hollow_among(self, parameters: Iterable[Parameter]) -> list[Parameter]:
        return [parameter for parameter in parameters if parameter in self._rows]

    def _hollow_like(self, parameter: Parameter) -> torch.Tensor:
        return parameter.new_zeros((), device=self._device).expand(parameter.shape)

    def _whole(self, parameter: Parameter) -> torch.Tensor:
        rows = self._rows[parameter]
        whole = rows.new_empty(sharding.count() * len(rows), *rows.shape[1:])
        dist.all_gather_into_tensor(whole, rows)
        return whole[: len(parameter)]
