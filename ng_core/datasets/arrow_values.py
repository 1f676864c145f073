"""Arrow's typed values as the JSON that they were made from.

A `feature` is what Hugging Face's `datasets` stores about a column beside its Arrow type, or None.
"""

import base64
import math
import struct
from contextlib import suppress
from datetime import date, time, timedelta
from decimal import Decimal
from typing import Any
from uuid import UUID

import pyarrow

from ng_core.datasets.media import ImageCell, unsent_media
from ng_core.datasets.records import DecimalText
from ng_core.jsontext import loads

_MEDIA = ("Audio", "Video", "Pdf", "Nifti")
_NARROW_FLOATS = {pyarrow.float16(): struct.Struct("<e"), pyarrow.float32(): struct.Struct("<f")}


def as_json(column: str, value: Any, type: Any, feature: Any) -> Any:
    if value is None:
        return None
    kind = feature.get("_type") if isinstance(feature, dict) else None
    if kind == "Image":
        return ImageCell(as_json(column, value, type, None))
    if kind in _MEDIA:
        raise unsent_media(column)
    if kind == "ClassLabel":
        return label_name(column, value, feature["names"])
    if isinstance(value, str) and (kind == "Json" or isinstance(type, pyarrow.JsonType)):
        try:
            return loads(value)
        except ValueError as error:
            raise ValueError(f"'{column}' holds text that is not valid JSON: {error}") from None
    if isinstance(value, float):
        value = _shortest_float(value, type)
    if not isinstance(value, dict | list | tuple):
        return _scalar(column, value)
    type = getattr(type, "storage_type", type)
    if isinstance(type, pyarrow.MapType):
        assert isinstance(value, dict)
        return {str(_scalar(column, key)): as_json(column, item, type.item_type, None) for key, item in value.items()}
    if isinstance(value, dict):
        # A struct has the keys of every row, with null for those that this row lacked.
        return {
            name: as_json(column, member, type.field(name).type, _feature_of_field(feature, name))
            for name, member in value.items()
            if member is not None
        }
    item_type = getattr(type, "value_type", None)
    return [as_json(column, item, item_type, _feature_of_item(feature)) for item in value]


def label_name(column: str, value: Any, names: list[str]) -> Any:
    """A class's name for its number. -1 marks a label that is withheld."""
    if not isinstance(value, int):
        return value
    if not -1 <= value < len(names):
        raise ValueError(f"'{column}' is {value}, but its {len(names)} labels count from 0")
    return None if value == -1 else names[value]


def _feature_of_field(feature: Any, name: str) -> Any:
    if not isinstance(feature, dict):
        return None
    # A Sequence of objects is stored as an object of lists.
    if feature.get("_type") == "Sequence":
        return [_feature_of_field(feature["feature"], name)]
    return feature.get(name)


def _feature_of_item(feature: Any) -> Any:
    if isinstance(feature, list):
        return feature[0]
    return feature.get("feature") if isinstance(feature, dict) else None


def _shortest_float(value: float, type: Any) -> float:
    """The shortest decimal that its own type stores as this value. Widened, a float32's 0.1 is 0.10000000149011612."""
    layout = _NARROW_FLOATS.get(type.value_type if isinstance(type, pyarrow.DictionaryType) else type)
    # A float16 also stores 8190 as 8192, but that is no shorter.
    if layout is None or (value.is_integer() and abs(value) <= 2**24):
        return value
    for digits in range(1, 10):
        rounded = float(f"{value:.{digits}g}")
        with suppress(OverflowError):
            if layout.pack(rounded) == layout.pack(value):
                return rounded
    return value


def _scalar(column: str, value: Any) -> Any:
    match value:
        case str() | int():
            return value
        case float():
            return value if math.isfinite(value) else None if math.isnan(value) else str(value)
        case date() | time():
            return value.isoformat()
        case timedelta():
            return value.total_seconds()
        case Decimal():
            # Zeros at the end come from the column's scale. `normalize` would also round to 28 digits.
            text = format(value, "f")
            return DecimalText(text.rstrip("0").removesuffix(".")) if "." in text else text
        case UUID():
            return str(value)
        case bytes():
            # Some writers store all text as bytes. Other bytes never become text, which they could be mistaken for.
            try:
                return value.decode()
            except UnicodeDecodeError:
                return {"base64": base64.b64encode(value).decode()}
    raise ValueError(f"'{column}' holds a {type(value).__name__}, which has no JSON form")
