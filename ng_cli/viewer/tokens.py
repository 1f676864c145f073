"""Token ids as text, with a tokenizer that is already on this machine. Nothing is downloaded, and no model loads."""

import contextlib
from functools import lru_cache
from pathlib import Path
from typing import Any

from ng_core.jsontext import Json
from rollmesh.results.rows import at


def add_texts(row: Json, folder: Path, named: str | None) -> None:
    """Give each sequence of the row's episode `texts`, one for each id, if a tokenizer is at hand."""
    trajectories = at(row, "episode", "trajectories")
    listed = [at(each, "payload", "sequences") for each in trajectories] if isinstance(trajectories, list) else []
    sequences = [sequence for each in listed if isinstance(each, list) for sequence in each if at(sequence, "ids")]
    run = folder.parent if folder.name == "episodes" else folder
    names = [named] if named else [run / "final", *run.glob("checkpoints/step_*"), at(row, "response", "model")]
    if sequences and (file := next(filter(None, (tokenizer_file(str(name)) for name in names if name)), None)):
        # The library raises bare Exceptions. Without it, or for ids that are not its own, the page shows the ids.
        with contextlib.suppress(Exception):
            from tokenizers.decoders import DecodeStream

            tokenizer = _load(file)
            for sequence in sequences:
                # A character that spans several tokens goes to the last of them.
                stream = DecodeStream(skip_special_tokens=False)
                sequence["texts"] = [
                    stream.step(tokenizer, id) or "" if tokenizer.id_to_token(id) is not None else f"‹{id}›"
                    for id in sequence["ids"]
                ]


def tokenizer_file(name: str) -> str | None:
    """In a model's folder, or in Hugging Face's cache."""
    with contextlib.suppress(ImportError, OSError, ValueError):
        if (file := Path(name, "tokenizer.json")).is_file():
            return str(file)
        from huggingface_hub import try_to_load_from_cache

        return cached if isinstance(cached := try_to_load_from_cache(name, "tokenizer.json"), str) else None
    return None


@lru_cache(maxsize=2)
def _load(file: str) -> Any:
    from tokenizers import Tokenizer

    return Tokenizer.from_file(file)
