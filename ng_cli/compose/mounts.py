"""The host's files that the containers need. They keep their paths, so the config means the same inside."""

import os
from collections.abc import Iterator
from pathlib import Path

from ng_core.config.kinds import FOLDERS
from ng_core.config.layers import Layers
from ng_core.config.load import MeshConfig
from ng_core.config.overrides import Override
from ng_core.config.paths import PACKAGE_ROOT, SHIPPED_CONFIGS
from ng_core.config.tree import leaves
from ng_core.jsontext import Json

# In the image: the home folder, and the place of the `results` volume.
HOME, RESULTS = "/home/rollmesh", "/results"
_IN_THE_IMAGE = [SHIPPED_CONFIGS, *(PACKAGE_ROOT / folder for folder in FOLDERS.values())]


def literal(text: object) -> str:
    """Compose fills in `$NAME` anywhere in its file."""
    return str(text).replace("$", "$$")


def bind(source: Path, target: object, *, writable: bool = False) -> Json:
    near = source.is_relative_to(Path.cwd())
    named = f"./{source.relative_to(Path.cwd())}".removesuffix("/.") if near else source
    return {"type": "bind", "source": literal(named), "target": literal(target), "read_only": not writable}


def outputs(config: MeshConfig) -> dict[str, Path]:
    """The folders that the config names for writing, by the override that sets each."""
    named = {"output_dir": config.settings.output_dir} if "output_dir" in config.settings.model_fields_set else {}
    for key, spec in config.servers.items():
        fields = () if spec.valid.url else ("output_dir", "weights_dir")
        named |= {f"{key}.{name}": Path(path) for name in fields if (path := getattr(spec.valid, name, None))}
    return {name: path.expanduser().resolve() for name, path in named.items()}


def user_mounts(config: MeshConfig, overrides: list[Override], workdir: str) -> list[Json]:
    """The working folder and what the config names outside it, read-only, and the output folders."""
    written = set(outputs(config).values())
    needed = set(_inputs(config, overrides))
    covered = {Path.cwd(), *needed, *written}
    own = [path for path in sorted(needed - written - {Path.cwd()}) if covered.isdisjoint(path.parents)]
    mounts = [bind(Path.cwd(), workdir), *(bind(path, path) for path in own)]
    mounts += [bind(path, path, writable=True) for path in sorted(written)]
    at_home = {text for _, text in leaves(config.public) if str(text).startswith("~/")}
    for text in sorted(text.partition(".py:")[0] + ".py" * (".py:" in text) for text in at_home):
        if os.path.exists(path := Path(text).expanduser()):
            mounts.append(bind(path.resolve(), HOME + text[1:]))
    return list({mount["target"]: mount for mount in mounts}.values())


def _inputs(config: MeshConfig, overrides: list[Override]) -> Iterator[Path]:
    layers = Layers(config.settings.max_config_bytes, config.settings.max_nesting)
    layers.stack(overrides)
    # A shipped file is in the image, but there it is found only by its short name.
    listed = [name for o in overrides if o.path == ("config_paths",) for _, name in leaves(o.value)]
    yield from (Path(name).resolve() for name in listed if name and os.path.exists(name))
    found = list(layers.files.keys() - {layers.env_file})
    for spec in (spec for spec in config.servers.values() if not spec.valid.url):
        code = [spec.source.file] if spec.source and spec.source.file else []
        for path in spec.found_paths.values():
            if ".py:" in path:
                code.append(path.rpartition(":")[0])
            else:
                found.append(Path(path))
        # With its neighbours, which it may import.
        yield from (Path(file).parent for file in code)
        models = (getattr(spec.valid, name, None) for name in ("model_name", "tokenizer"))
        for folder in (Path(os.path.abspath(name)) for name in models if isinstance(name, str) and os.path.isdir(name)):
            # In Hugging Face's cache, the files are links.
            yield from (
                folder,
                folder.resolve(),
                *(file.resolve().parent for file in folder.iterdir() if file.is_file()),
            )
    # The rows of a folder of tasks hold its path on the host, even if it is a shipped one.
    yield from (path for path in found if path.is_dir() or not any(map(path.is_relative_to, _IN_THE_IMAGE)))
