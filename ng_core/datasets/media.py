"""A row whose prompt needs a picture or a sound from another column must not be scored without it."""

import re
from typing import Any

from ng_core.datasets.columns import fold
from ng_core.jsontext import Json, dumps

_COLUMN = re.compile(r"(image|video|audio)(s|_?\d+|_(path|url|file)s?)?")
# As in verl, LLaVA and MMMU, and as a part of a message in TRL.
_PLACEHOLDER = re.compile(rb'<(image|video|audio)[ _]?\d*>|"type":"(image|video|audio)"')


def unsent_media(column: str) -> ValueError:
    return ValueError(
        f"'{column}' holds media that the model would not get; "
        "put each image in the prompt as an image_url part, or remove the column if the task does not need it"
    )


def refuse_unsent_media(row: Json, request: Json) -> None:
    for column, value in row.items():
        if value and _COLUMN.fullmatch(fold(column)):
            prompt = dumps(request.get("input"))
            # Text alone may be something else, such as a container's image.
            if b'"type":"input_image"' not in prompt and (_PLACEHOLDER.search(prompt) or _holds_files(value)):
                raise unsent_media(column)


def _holds_files(value: Any) -> bool:
    members = value if isinstance(value, list) else [value]
    return any(isinstance(member, dict) and member.keys() & {"bytes", "base64"} for member in members)
