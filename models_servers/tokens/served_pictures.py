"""A prompt with pictures as SGLang and vLLM take it: one token for each picture, and the pictures beside the ids."""

import functools
from typing import TYPE_CHECKING, Any, NamedTuple

from ng_core.modeling.vision.families import QwenVl
from ng_core.pictures import Picture
from ng_core.protocol.error_types import ErrorType
from ng_core.protocol.errors import MeshError, bad_request
from ng_core.protocol.prompt import PlacedPicture, Prompt

if TYPE_CHECKING:
    from ng_core.modeling.vision.processor import PictureProcessor

_REMEMBERED_PICTURES = 64


class FoldedPrompt(NamedTuple):
    ids: list[int]
    urls: list[str]


class PictureFolder:
    """An engine unfolds each picture's token itself, so only a family whose pictures are one run of tokens fits."""

    def __init__(self, engine_name: str, processor: "PictureProcessor", tokenizer: Any) -> None:
        self._engine_name = engine_name
        self._processor = processor
        self._tokenizer = tokenizer
        self._resized = functools.lru_cache(_REMEMBERED_PICTURES)(self._resize)

    def fold(self, prompt: Prompt) -> FoldedPrompt:
        family = self._processor.family
        if not isinstance(family, QwenVl):
            problem = f"{self._engine_name} gets pictures only for Qwen2.5-VL and Qwen3-VL"
            raise bad_request(f"{problem}; run this model with transformers_model")
        ids: list[int] = []
        position = 0
        for picture in prompt.pictures:
            ids += prompt.ids[position : picture.start + 1]
            position = picture.end
        ids += prompt.ids[position:]
        # SGLang looks for them in the decoded text.
        text = self._tokenizer.decode(ids)
        if text.count(family.image_token) != len(prompt.pictures) or family.video_token in text:
            problem = f"the conversation has a token such as {family.image_token} that stands for no picture"
            raise bad_request(f"{problem}, and {self._engine_name} would take it for one")
        return FoldedPrompt(ids, list(map(self._resized, prompt.pictures)))

    def other_tokens(self) -> MeshError:
        message = (
            f"{self._engine_name} has given a picture other tokens than this server has, so the trainer would not see "
            "what it saw. Keep image_processor_kwargs within the engine's own limits on a picture's size"
        )
        return MeshError(ErrorType.ENGINE_ERROR, message)

    def _resize(self, picture: PlacedPicture) -> str:
        """It is sent upright and at its final size, because an engine would resize with another library."""
        return Picture(self._processor.resized(picture)).url
