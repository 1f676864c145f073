"""A picture as the arrays that a vision tower takes. A sampler and its trainer make them alike, with Pillow."""

import json
import threading
from collections import OrderedDict
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy
import transformers

from ng_core.jsontext import Json
from ng_core.modeling.language_model import config_of, hub_options, loading, optional_file
from ng_core.modeling.source import ModelSource
from ng_core.modeling.vision.families import VISION_FAMILIES, VisionFamily
from ng_core.pictures import PictureError, decode
from ng_core.protocol.arrays import Array
from ng_core.protocol.errors import UsageError, did_you_mean
from ng_core.protocol.prompt import Grid, PlacedPicture

if TYPE_CHECKING:
    from PIL.Image import Image
    from transformers import PreTrainedTokenizerBase

_IMAGE_CONFIG = "preprocessor_config.json"
_PROCESSOR_CONFIG = "processor_config.json"
_TEMPLATE = "chat_template.json"
_FILES = (_IMAGE_CONFIG, _PROCESSOR_CONFIG, _TEMPLATE, "video_preprocessor_config.json")
_CACHE_BYTES = 256 * 2**20
_REMEMBERED_GRIDS = 65536
# How many pictures are decoded at once, each with up to some hundred megabytes.
_DECODERS = 4


@dataclass(frozen=True)
class Processed:
    grid: Grid
    # The arguments of the model's `get_image_features`.
    arrays: dict[str, Array]

    @property
    def size(self) -> int:
        return sum(array.nbytes for array in self.arrays.values())


class PictureProcessor:
    """Any thread may call it. A picture is known by its digest, so a group's rollouts have it decoded once."""

    def __init__(self, family: VisionFamily, image_processor: Any, files: dict[str, bytes]) -> None:
        self.family = family
        self._image_processor = image_processor
        self._files = files
        self._latest = OrderedDict[str, Processed]()
        self._latest_bytes = 0
        self._grids = OrderedDict[str, Grid]()
        self._remembering = threading.Lock()
        self._decoders = [threading.Lock() for _ in range(_DECODERS)]

    def grid_of(self, digest: str, url: str) -> Grid:
        """Raise PictureError unless the model can take the picture."""
        return self._grids.get(digest) or self.process(digest, url).grid

    def process(self, digest: str, url: str) -> Processed:
        with self._decoders[hash(digest) % _DECODERS]:
            if (processed := self._latest.get(digest)) is None:
                processed = self._process(url)
                self._remember(digest, processed)
            return processed

    def resized(self, picture: PlacedPicture) -> "Image":
        """Return it at the size of its grid, in a family whose grid counts tokens."""
        settings = self._image_processor
        cell = settings.patch_size * settings.merge_size
        rows, columns = picture.grid
        return decode(picture.url).resize((columns * cell, rows * cell), settings.resample)

    def save(self, folder: Path) -> None:
        """Write what `AutoProcessor` needs beside the tokenizer, with the settings that are in use."""
        for name, content in self._files.items():
            (folder / name).write_bytes(content)
        self._image_processor.save_pretrained(folder)
        settings = json.loads(self._files.get(_PROCESSOR_CONFIG, b"{}"))
        # This copy would win over the image processor's own file.
        if "image_processor" in settings:
            settings["image_processor"] = json.loads((folder / _IMAGE_CONFIG).read_bytes())
            (folder / _PROCESSOR_CONFIG).write_text(json.dumps(settings, indent=2))

    def _process(self, url: str) -> Processed:
        image = decode(url)
        try:
            output = self._image_processor([[image]], **self.family.processor_options)
        except ValueError as error:
            raise PictureError(f"the model's processor refuses a picture of {image.size} pixels: {error}") from None
        arrays = {name: numpy.asarray(output[name]) for name in self.family.inputs if name in output}
        return Processed(self.family.grid_of(output), arrays)

    def _remember(self, digest: str, processed: Processed) -> None:
        with self._remembering:
            self._grids[digest] = processed.grid
            if len(self._grids) > _REMEMBERED_GRIDS:
                self._grids.popitem(last=False)
            self._latest[digest] = processed
            self._latest_bytes += processed.size
            while self._latest_bytes > _CACHE_BYTES and len(self._latest) > 1:
                self._latest_bytes -= self._latest.popitem(last=False)[1].size


def load_processor(source: ModelSource, tokenizer: "PreTrainedTokenizerBase") -> PictureProcessor | None:
    """Return None for a model of no known family, or one without a processor's files."""
    with loading(source):
        config = config_of(source)
        family = VISION_FAMILIES.get(config.model_type)
        paths = {name: optional_file(source, name) for name in _FILES} if family else {}
        files = {name: path.read_bytes() for name, path in paths.items() if path}
        if not (family and files.keys() & {_IMAGE_CONFIG, _PROCESSOR_CONFIG}):
            if source.image_processor_kwargs:
                raise UsageError(f"image_processor_kwargs: '{source.model_name}' takes no pictures")
            return None
        if source.chat_template:
            files.pop(_TEMPLATE, None)
        return PictureProcessor(family(config, tokenizer), _image_processor(source), files)


def _image_processor(source: ModelSource) -> Any:
    settings: Json = source.image_processor_kwargs or {}
    options = hub_options(source) | {"backend": "pil"}
    processor = transformers.AutoImageProcessor.from_pretrained(source.model_name, **options, **settings)
    known = processor.valid_kwargs.__annotations__
    if unknown := settings.keys() - known:
        name = min(unknown)
        raise UsageError(f"image_processor_kwargs: the model's processor has no '{name}'{did_you_mean(name, known)}")
    if settings.get("do_pan_and_scan"):
        raise UsageError("image_processor_kwargs: do_pan_and_scan is not supported")
    return processor
