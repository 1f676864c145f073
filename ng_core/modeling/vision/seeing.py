"""A forward pass with pictures. It enters the language model directly, since a row may hold many sequences."""

from collections.abc import Mapping
from typing import Any

import numpy
import torch
from transformers import PreTrainedModel

from ng_core.modeling.devices import to_device
from ng_core.modeling.vision.layout import Layout
from ng_core.modeling.vision.processor import PictureProcessor
from ng_core.protocol.prompt import PlacedPicture


class SeeingModel:
    def __init__(self, model: PreTrainedModel, processor: PictureProcessor) -> None:
        self.family = processor.family
        self._model = model
        self._processor = processor

    def encode(self, picture: PlacedPicture, device: torch.device) -> torch.Tensor:
        """[level, token, hidden], from the vision tower."""
        arrays = self._processor.process(picture.digest, picture.url).arrays
        inputs = {name: torch.tensor(array, device=device) for name, array in arrays.items()}
        return self.family.features_in(self._model.base_model.get_image_features(**inputs, return_dict=True))

    def hidden_states(
        self, ids: torch.Tensor, layout: Layout, features: Mapping[str, torch.Tensor], **options: Any
    ) -> torch.Tensor:
        """[token, hidden], for ids of the shape [1, token]. `features` has each picture's, under its digest."""
        device = ids.device
        text_model = getattr(self._model.base_model, self.family.text_model)
        embeddings = text_model.get_input_embeddings()(ids)
        if layout.shown:
            # In the order of the row, in which a mask would take them.
            places = to_device(torch.from_numpy(numpy.concatenate([part.places for part in layout.shown])), device)
            first, *deeper = _features_in_row(layout, features).to(embeddings.dtype)
            embeddings = embeddings.index_copy(1, places, first[None])
            if deeper:
                is_picture = torch.zeros_like(ids, dtype=torch.bool).index_fill_(1, places, True)
                options |= {"visual_pos_masks": is_picture, "deepstack_visual_embeds": deeper}
        positions = to_device(torch.from_numpy(layout.rotary_positions), device)
        if self.family.has_grid_positions:
            positions = positions[:, None]
        output = text_model(inputs_embeds=embeddings, position_ids=positions, use_cache=False, **options)
        states: torch.Tensor = output.last_hidden_state[0]
        return states


def _features_in_row(layout: Layout, features: Mapping[str, torch.Tensor]) -> torch.Tensor:
    parts = []
    for part in layout.shown:
        whole = features[part.picture.digest]
        if whole.shape[1] != part.features:
            counts = f"{whole.shape[1]} features for a picture that has {part.features} tokens in its prompt"
            raise ValueError(f"the vision tower gives {counts}; the processor's settings do not fit the model")
        parts.append(whole[:, part.first : part.first + len(part.places)])
    return torch.cat(parts, dim=1)
