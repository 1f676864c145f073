"""The pictures of the engine's steps."""

import torch

from models_servers.transformers_model.engine.step import Sequence, Step
from ng_core.modeling.vision.layout import Layout, Span, lay_out
from ng_core.modeling.vision.seeing import SeeingModel


class Sight:
    def __init__(self, model: SeeingModel) -> None:
        self._model = model
        self.family = model.family
        # Those of the latest step that had any, whose last picture the next step may go on with. By digest.
        self._features: dict[str, torch.Tensor] = {}

    def forget(self) -> None:
        """The weights are about to change."""
        self._features = {}

    def chunk_length(self, sequence: Sequence, wanted: int) -> int:
        """A chunk must not end inside a picture whose tokens see each other."""
        end = sequence.computed + wanted
        if self.family.is_bidirectional:
            end = next((picture.end for picture in sequence.pictures if picture.start < end < picture.end), end)
        return end - sequence.computed

    def layout_of(self, step: Step, positions: list[int]) -> Layout:
        spans = (Span(sequence.ids, sequence.pictures, *run[1:]) for sequence, run in step.with_pictures)
        return lay_out(self.family, positions, spans)

    def hidden_states(self, ids: torch.Tensor, layout: Layout) -> torch.Tensor:
        """[token, hidden]."""
        pictures = {part.picture.digest: part.picture for part in layout.shown}
        self._features = {digest: known for digest, known in self._features.items() if digest in pictures}
        for digest, picture in pictures.items():
            if digest not in self._features:
                self._features[digest] = self._model.encode(picture, ids.device)
        return self._model.hidden_states(ids[None], layout, self._features)
