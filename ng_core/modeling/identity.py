"""Which model a name stands for just now. Importing this loads no library."""

import contextlib
from pathlib import Path

from ng_core.digests import contents_digest

# What loading reads. The folder may also hold checkpoints, or the results of evaluating it.
_MODEL_FILES = (
    *("*.safetensors", "pytorch_model*.bin", "*.gguf", "config.json", "generation_config.json", "adapter_config.json"),
    *("tokenizer*", "special_tokens_map.json", "added_tokens.json", "vocab.*", "merges.txt", "chat_template.*"),
    *("preprocessor_config.json", "processor_config.json", "dataset_statistics.json"),
)
_HUB_SECONDS = 10


def folder_digest(folder: Path) -> str | None:
    with contextlib.suppress(OSError):  # The server says what is wrong with it.
        return contents_digest({file.name: file for pattern in _MODEL_FILES for file in folder.glob(pattern)})
    return None


def hub_commit(name: str, revision: str | None) -> str | None:
    """The one that loading would take: the Hub's, or the download cache's where the Hub can't be reached."""
    with contextlib.suppress(Exception):  # Its errors have no common class, and the server reports the same ones.
        import huggingface_hub as hub

        with contextlib.suppress(Exception):
            url = hub.hf_hub_url(name, "config.json", revision=revision)
            if commit := hub.get_hf_file_metadata(url, timeout=_HUB_SECONDS).commit_hash:
                return str(commit)
        if isinstance(cached := hub.try_to_load_from_cache(name, "config.json", revision=revision), str):
            return Path(cached).parent.name
    return None
