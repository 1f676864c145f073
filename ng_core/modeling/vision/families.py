"""What differs between the families of models that see. Importing this loads no model library."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar

from ng_core.jsontext import Json
from ng_core.protocol.prompt import Grid

if TYPE_CHECKING:
    import torch
    from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase


class VisionFamily:
    """It follows the family's processor in transformers, which can't be loaded without libraries for video."""

    # Attributes of the base model: the language model, and all that a picture passes through before it.
    text_model: ClassVar[str] = "language_model"
    tower: ClassVar[tuple[str, ...]]
    # What the image processor is called with, and which of its outputs `get_image_features` takes.
    processor_options: ClassVar[Json] = {}
    inputs: ClassVar[tuple[str, ...]] = ("pixel_values",)
    # Whether a token's rotary position is its time, row and column (M-RoPE).
    has_grid_positions: ClassVar[bool] = False
    # Whether a picture's tokens all see each other.
    is_bidirectional: ClassVar[bool] = False

    def __init__(self, config: "PreTrainedConfig", tokenizer: "PreTrainedTokenizerBase") -> None:
        self._config = config
        self._tokenizer = tokenizer
        self.image_id: int = config.image_token_id
        self.image_token = self._token("image_token_id")

    @property
    def placeholder(self) -> str:
        """The token that a chat template writes for a picture, and that `expansion` replaces."""
        return self.image_token

    @property
    def reserved_tokens(self) -> list[str]:
        """Those that only a picture may bring into a prompt."""
        raise NotImplementedError

    def framed(self, expansion: str) -> str:
        """Add what the family's chat template writes around the placeholder."""
        return expansion

    def grid_of(self, processed: Mapping[str, Any]) -> Grid:
        raise NotImplementedError

    def expansion(self, grid: Grid) -> str:
        raise NotImplementedError

    def features_in(self, output: Any) -> "torch.Tensor":
        """[level, token, hidden]. Level 0 replaces the embeddings, and the others are added after the first layers."""
        features: torch.Tensor = output.pooler_output[0]
        return features[None]

    def _token(self, setting: str) -> str:
        id = getattr(self._config, setting)
        if id >= len(self._tokenizer):
            raise ValueError(f"its {setting} is {id}, and its tokenizer has no such token")
        return str(self._tokenizer.convert_ids_to_tokens(id))


class SmolVlm(VisionFamily):
    """A picture is cut into a grid of tiles, and then shown whole. The grid (0, 0) has no tiles."""

    text_model = "text_model"
    tower = ("vision_model", "connector")
    processor_options: ClassVar[Json] = {"return_row_col_info": True}
    inputs = ("pixel_values", "pixel_attention_mask")
    _FRAME = "<fake_token_around_image>"

    @property
    def reserved_tokens(self) -> list[str]:
        return [self.image_token, self._FRAME]

    def grid_of(self, processed: Mapping[str, Any]) -> Grid:
        return int(processed["rows"][0][0]), int(processed["cols"][0][0])

    def expansion(self, grid: Grid) -> str:
        vision = self._config.vision_config
        tile = self.image_token * ((vision.image_size // vision.patch_size) ** 2 // self._config.scale_factor**2)
        rows, columns = grid
        text = ""
        for row in range(1, rows + 1):
            text += "".join(f"{self._FRAME}<row_{row}_col_{column}>{tile}" for column in range(1, columns + 1)) + "\n"
        whole = f"{self._FRAME}<global-img>{tile}{self._FRAME}"
        return f"{text}\n{whole}" if text else whole

    def features_in(self, output: Any) -> "torch.Tensor":
        import torch

        return torch.cat([features.flatten(0, -2) for features in output.pooler_output])[None]


class QwenVl(VisionFamily):
    """A picture has a token for each cell of its grid."""

    tower = ("visual",)
    inputs = ("pixel_values", "image_grid_thw")
    has_grid_positions = True

    @property
    def reserved_tokens(self) -> list[str]:
        return [self._token(f"{name}_token_id") for name in ("image", "video", "vision_start", "vision_end")]

    @property
    def video_token(self) -> str:
        return self._token("video_token_id")

    def framed(self, expansion: str) -> str:
        return self._token("vision_start_token_id") + expansion + self._token("vision_end_token_id")

    def grid_of(self, processed: Mapping[str, Any]) -> Grid:
        _, rows, columns = processed["image_grid_thw"][0]
        merged = self._config.vision_config.spatial_merge_size
        return int(rows) // merged, int(columns) // merged

    def expansion(self, grid: Grid) -> str:
        return self.image_token * (grid[0] * grid[1])


class Qwen3Vl(QwenVl):
    def features_in(self, output: Any) -> "torch.Tensor":
        import torch

        # A level is a tensor, or in later releases of transformers a tuple with one for each picture.
        levels = [level if isinstance(level, torch.Tensor) else level[0] for level in output.deepstack_features]
        return torch.stack([output.pooler_output[0], *levels])


class Gemma3(VisionFamily):
    """Every picture has the same number of tokens."""

    tower = ("vision_tower", "multi_modal_projector")
    processor_options: ClassVar[Json] = {"do_pan_and_scan": False}
    is_bidirectional = True

    @property
    def placeholder(self) -> str:
        return self._token("boi_token_id")

    @property
    def reserved_tokens(self) -> list[str]:
        return [self.image_token, self.placeholder, self._token("eoi_token_id")]

    def grid_of(self, processed: Mapping[str, Any]) -> Grid:
        return 0, 0

    def expansion(self, grid: Grid) -> str:
        tokens = self.image_token * int(self._config.mm_tokens_per_image)
        return f"\n\n{self.placeholder}{tokens}{self._token('eoi_token_id')}\n\n"


# By `model_type`.
VISION_FAMILIES: dict[str, type[VisionFamily]] = {
    "idefics3": SmolVlm,
    "smolvlm": SmolVlm,
    "qwen2_5_vl": QwenVl,
    "qwen3_vl": Qwen3Vl,
    "gemma3": Gemma3,
}


def vision_tower(model: "PreTrainedModel") -> list["torch.nn.Module"]:
    """Return the tower and its projector. There are none in a model of no known family."""
    family = VISION_FAMILIES.get(model.config.model_type)
    return [getattr(model.base_model, name) for name in family.tower] if family else []


def modules_of_tower(model: "PreTrainedModel") -> set["torch.nn.Module"]:
    return {module for part in vision_tower(model) for module in part.modules()}
