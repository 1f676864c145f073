"""What decides a server's results, so that a resumed run can't mix two different experiments."""

import hashlib
import os
from collections.abc import Iterator
from pathlib import Path

from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from ng_core.config.load import MeshConfig
from ng_core.config.schema import Code, File, Operational, ServerConfig
from ng_core.config.secrets import is_secret_name, is_typed_secret
from ng_core.config.servers import ServerSpec
from ng_core.config.tree import KeyPath, leaves
from ng_core.config.user_modules import imported_by
from ng_core.digests import path_digest
from ng_core.fingerprint import DIGEST, NOT_THERE, Fingerprint, WatchedPath
from ng_core.jsontext import Json
from ng_core.protocol.errors import dotted
from ng_core.run_outputs import outputs_of
from ng_core.scrubbing import MASK

# Format 1 did not store a field at its default, so a run that names none of these may have had these values.
_FORMER_DEFAULTS = {"per_rollout": False, "max_answer_chars": 16_000, "cpus": 1, "test_timeout_sec": 300}
MODULE = "imported module "
# The fields of a model that one of its digests stands for.
_MODEL_PLACES = {"model_name": "model's folder", "tokenizer": "tokenizer's folder", "revision": "revision"}


def server_fingerprint(spec: ServerSpec, config: MeshConfig) -> Fingerprint:
    """Our own source and installed libraries stay out, so that a run resumes after an upgrade."""
    code: Json = {"implementation": spec.source.name if spec.source else spec.implementation}
    if spec.source and spec.source.file:
        code["entrypoint (SHA-256)"] = _digest(Path(spec.source.file).read_bytes())
    if spec.source and spec.source.pickled:
        code["class (SHA-256)"] = spec.source.pickled.digest
    chosen = _settings(spec, config, _without_former_defaults(spec.valid.model_dump(exclude_defaults=True)))
    # Unset secrets stay out too, so that a run goes on once it is given the key that it lacked.
    fields = {name: value for name, value in spec.valid.model_dump().items() if not _is_one_secret(spec, name, value)}
    values = _settings(spec, config, fields)
    for name, digest in spec.valid.digests_of_fields().items():
        values.pop(name, None)
        values |= {name + DIGEST: digest} if digest else {}
    if spec.source and spec.source.file:
        # Not among the chosen, because earlier runs did not store it.
        values["class in the entrypoint"] = spec.source.class_name
    results = _results(config)
    digests, paths = _files(spec, results)
    # A trainer reads its own files once.
    is_watched = spec.kind != "trainer_server" and (bool(paths) or spec.valid.has_digests_in_use)
    values = code | values | digests
    places = _places(spec, values, paths)
    return Fingerprint(
        values=values, chosen=code | chosen, places=places, paths=paths, results=results, is_watched=is_watched
    )


def _places(spec: ServerSpec, values: Json, paths: dict[str, WatchedPath]) -> dict[str, str]:
    """Each field that only says where something is, with the entry that has its digest."""
    places = {field: name + DIGEST for field, name in _MODEL_PLACES.items() if name + DIGEST in values}
    programs = {file.path: name for name, file in paths.items() if name.startswith("mcp_servers.")}
    for path, found in spec.found_paths.items():
        if ".py:" not in found and dotted(path) + DIGEST in values:
            places[dotted(path)] = dotted(path) + DIGEST
    for path, value in leaves(spec.fields):
        if path[0] == "mcp_servers" and path[2:3] in (("command",), ("args",)):
            has_own_folder = (*path[:2], "cwd") in spec.found_paths
            if not has_own_folder and (name := programs.get(os.path.realpath(str(value).replace("\0", "")))):
                places[dotted(path)] = name
    return places


def _without_former_defaults(fields: Json) -> Json:
    return {
        name: _without_former_defaults(value) if isinstance(value, dict) else value
        for name, value in fields.items()
        if (name, value) not in _FORMER_DEFAULTS.items()
    }


def _settings(spec: ServerSpec, config: MeshConfig, fields: Json) -> Json:
    public = config.public[spec.key][spec.kind][spec.implementation]
    settings = {}
    for name, value in fields.items():
        if not _is_decisive(spec, name):
            continue
        shown = public.get(spec.written_as.get(name, name))
        if spec.unread and not is_secret_name(name):
            # Masked only for want of its type, so it must still count.
            settings[f"{name} (SHA-256)"] = _digest(repr(value).encode())
        elif isinstance(named := getattr(spec.valid, name, None), File):
            file, member = type(named)(spec.found_paths[name,]).parts()
            digest = _digest(Path(file).read_bytes() if Path(file).is_file() else b"")
            settings[name] = (member and f"{member} in ") + f"a file with the SHA-256 {digest}"
        elif name not in spec.fields and (is_secret_name(name) or isinstance(value, Path)):
            continue  # A default path depends on where the code is installed, and its digest stands for it.
        elif shown != MASK:
            has_secret = any(MASK in leaf for _, leaf in leaves(shown) if isinstance(leaf, str))
            settings[name] = shown if has_secret else to_jsonable_python(_ordered(value), fallback=repr)
    return settings


def _is_one_secret(spec: ServerSpec, name: str, value: object) -> bool:
    """Whether the field is for a single secret, such as an API key."""
    # A switch hides nothing, and a collection such as `headers` is masked entry by entry.
    if isinstance(value, bool | dict | list):
        return False
    return is_secret_name(name) or is_typed_secret(spec.config_type, (name,))


def _is_decisive(spec: ServerSpec, name: str) -> bool:
    info = spec.config_type.model_fields.get(name)
    inherited = name in ServerConfig.model_fields and name not in spec.config_type.own_fields()
    return not (inherited or (info and Operational in info.metadata))


def _results(config: MeshConfig) -> list[str]:
    """A field may name a folder that also takes the run's results."""
    output = config.settings.output_jsonl_fpath
    outputs = outputs_of(output.resolve()) if output and output.name else []
    return [str(path) for path in (config.settings.output_dir.resolve(), *outputs)]


def _files(spec: ServerSpec, results: list[str]) -> tuple[dict[str, str], dict[str, WatchedPath]]:
    """The digests of the data that its fields name and of the user's modules that its code imports, and their paths."""
    if spec.source is None:
        return {}, {}
    data: dict[str, Path | None] = {}
    # The settings have the contents of these already.
    in_settings = {"entrypoint": Path(spec.source.file)} if spec.source.file else {}
    code_fields = {"entrypoint"}
    for path, value in _paths_in(spec.valid, ()):
        if _is_decisive(spec, str(path[0])):
            found = spec.found_paths.get(path)
            file = Path(type(value)(found).parts()[0] if isinstance(value, File) else found) if found else None
            code_fields |= {dotted(path)} if isinstance(value, Code) else set()
            if not (isinstance(value, File) and len(path) == 1):
                data[dotted(path)] = file
            elif file:
                in_settings[dotted(path)] = file
    further = spec.valid.further_files(spec.launch_fields())
    code = [file for file in (in_settings | data).values() if file and file.suffix == ".py"]
    programs = [file for file in further.files.values() if file.suffix == ".py"]
    folders = [*dict.fromkeys(file.parent for file in code + programs), *further.import_folders]
    folders += [*map(Path, spec.source.import_path), Path.cwd()]
    # Another process, such as an MCP server, imports these anew each time that it starts.
    of_programs = imported_by(programs, folders, further.modules)
    pickled = spec.source.pickled
    of_class = imported_by([], list(map(Path, pickled.import_path)), pickled.modules) if pickled else {}
    modules = spec.loaded_modules | imported_by(code, folders) | of_class | of_programs
    data |= further.files | {MODULE + name: file for name, file in modules.items()}
    own_code = code_fields | {MODULE + name for name in modules.keys() - of_programs.keys()}
    paths = {
        name + DIGEST: WatchedPath(path=str(file), digest=path_digest(file, results), is_code=name in own_code)
        for name, file in (in_settings | data).items()
        if file
    }
    return {name + DIGEST: paths[name + DIGEST].digest if file else NOT_THERE for name, file in data.items()}, paths


def _paths_in(value: object, path: KeyPath) -> Iterator[tuple[KeyPath, Path | File]]:
    if isinstance(value, Path | File):
        yield path, value
    elif isinstance(value, BaseModel):
        for name, info in type(value).model_fields.items():
            if Operational not in info.metadata:
                yield from _paths_in(getattr(value, name), (*path, name))
    elif isinstance(value, dict | list):
        for key, member in enumerate(value) if isinstance(value, list) else value.items():
            yield from _paths_in(member, (*path, key))


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


def _ordered(value: object) -> object:
    """A set has another order in each process."""
    if isinstance(value, dict):
        return {key: _ordered(member) for key, member in value.items()}
    return sorted(value, key=repr) if isinstance(value, set | frozenset) else value
