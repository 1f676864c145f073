"""Where a language model comes from and how it is loaded. Importing this loads no model library."""

from dataclasses import dataclass, fields
from typing import Self

from ng_core.jsontext import Json
from ng_core.protocol.weights import WeightsOrigin


@dataclass(frozen=True)
class ModelSource:
    """A model server reports its own with its weights, so that a trainer loads the same model."""

    model_name: str
    revision: str | None = None
    trust_remote_code: bool = False
    # Jinja text that replaces the tokenizer's.
    chat_template: str | None = None
    # The longest sequence that the model will see, if that is known.
    context_length: int | None = None
    # Settings that replace those of a vision model's image processor.
    image_processor_kwargs: Json | None = None

    @classmethod
    def of_policy(cls, policy: WeightsOrigin) -> Self:
        return cls(**policy.model_dump(include={field.name for field in fields(cls)}))
