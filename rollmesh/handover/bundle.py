"""All that a run saves so that it can be repeated: gathered before its servers start, and written once it has begun."""

import base64
import contextlib
import dataclasses
import logging
import os
import re
import textwrap
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

from ng_core.atomic import atomic_write
from ng_core.client.directory import ServerInstance
from ng_core.config.fingerprint import MODULE
from ng_core.config.load import MeshConfig
from ng_core.config.pickled_class import SUFFIX, PickledClass
from ng_core.config.servers import ServerSpec
from ng_core.config.standalone import named_files, shipped_name
from ng_core.config.tree import KeyPath, display, leaves
from ng_core.digests import path_digest
from ng_core.fingerprint import DIGEST, WatchedPath
from ng_core.jsontext import Json
from ng_core.secret_names import is_secret_name
from rollmesh.handover.copying import FileCopy, copy_folder_at, describe_left_out
from rollmesh.handover.datasets import absolute_pattern, add_dataset, place_of_pattern
from rollmesh.handover.provenance import provenance_of
from rollmesh.handover.redaction import REMOVED, Redactor, is_secret_file, without
from rollmesh.handover.run_config import RunConfig, is_run_config

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Recipe:
    """This says how a run's config is run again."""

    command: str
    file: Path
    # The keys of its servers, and the names of its settings.
    keys: Collection[str]
    settings: Collection[str]
    # Values that replace the config's, by their places. None removes one.
    changes: Mapping[KeyPath, object]
    datasets: Collection[Path]
    # Whether the file's name is the run's even where an earlier release wrote it.
    owns_file: bool = False


class Bundle:
    """Without a recipe, as for servers of a running mesh, it has only the provenance and the code."""

    def __init__(
        self, config: MeshConfig, servers: Mapping[str, ServerInstance], code_folder: Path, recipe: Recipe | None
    ) -> None:
        self._config = config
        self._servers = servers
        self._recipe = recipe
        self._notes: list[str] = []
        watched = [item for server in servers.values() for item in server.fingerprint.paths.items()]
        # An entrypoint comes before what it imports.
        watched.sort(key=lambda item: item[0].startswith(MODULE))
        self._watched = [(name, file) for name, file in watched if not shipped_name(Path(file.path))]
        code = list(dict.fromkeys(Path(file.path) for name, file in self._watched if _is_program(name, file)))
        self.provenance: Json = provenance_of(servers.values(), code, config.scrub)

        folders = {*(file.parent for file in code), *(root for key in servers for root in self._import_roots(key))}
        self._redactor = Redactor(config.scrub.secrets, {Path.cwd(), *folders})
        results = {path for server in servers.values() for path in server.fingerprint.results}
        folder = copy_folder_at(code_folder.parent.resolve() / code_folder.name)
        self._copy = FileCopy(folder, folders, self._redactor, config.settings.max_copy_bytes, results)
        self._add_files()
        self._run_config = self._config_for(recipe) if recipe else None
        for file in self._copy.incomplete:
            logger.warning("%s is a run's copy, and lacks a secret: replace %s in it", display(file), REMOVED.decode())

    def copy_of(self, dataset: str) -> str | None:
        """Return where the run keeps the dataset, relative to the run's folder."""
        place = self._copy.place_of(Path(dataset).resolve()) if self._recipe and os.path.exists(dataset) else None
        return str(place.relative_to(self._copy.folder.parent)) if place else None

    def change(self, place: KeyPath, value: object) -> None:
        """Set a value of the config that only the run itself has settled."""
        if self._run_config:
            self._run_config.set(place, value)

    def write(self, *, resuming: bool) -> None:
        """If this fails, the run goes on without its copy."""
        if resuming and not self._recipe:  # The code is the same, and an earlier start may have saved more.
            return
        notes = [*self._notes, *describe_left_out(self._copy)]
        for file in self._copy.redacted:
            notes.append(f"the run's copy of {display(file)} has {REMOVED.decode()} where that has a secret")
        try:
            self._copy.write()
            if self._recipe and self._run_config:
                _write_config(self._recipe, self._run_config.text(self._recipe.command, self._recipe.file.name, notes))
        except OSError as error:
            logger.warning("the run's code and config are not saved: %s", error)
        for note in notes:
            logger.info("Note: %s", note)

    def _add_files(self) -> None:
        """Code comes first, and a run without a config gets no data."""
        for name, file in self._watched:
            path = Path(file.path)
            if _is_program(name, file) and path_digest(path) != file.digest:
                self._copy.left_out[path] = "it is no longer what its server has loaded"
            elif _is_program(name, file):
                with self._unless_unreadable(path):
                    self._copy.add_code(path)
        if not self._recipe:
            return
        for dataset in self._recipe.datasets:
            with self._unless_unreadable(dataset):
                add_dataset(self._copy, dataset, self._config.settings)
        for name, file in self._watched:
            path = Path(file.path)
            field = re.sub(r"_(file|f?path)$", "", name.removesuffix(DIGEST))
            if _is_program(name, file):
                continue
            if is_secret_name(field, variable=True) or field == "key" or is_secret_file(path):
                self._copy.left_out[path] = "it may hold a secret"
            else:
                with self._unless_unreadable(path):
                    self._copy.add_data(path)

    @contextlib.contextmanager
    def _unless_unreadable(self, path: Path) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self._copy.left_out[path] = f"it can't be read: {error.strerror}"

    def _import_roots(self, key: str) -> Iterator[Path]:
        """Yield the folder from which each of the user's modules is imported."""
        for name, file in self._servers[key].fingerprint.paths.items():
            if name.startswith(MODULE):
                path = Path(file.path)
                levels = name.removesuffix(DIGEST).count(".") + (path.name == "__init__.py")
                yield path.parents[min(levels, len(path.parents) - 1)]

    def _config_for(self, recipe: Recipe) -> RunConfig:
        run_config = RunConfig(self._config, recipe.keys, recipe.settings, self._copy.folder.parent)
        for place, file, member in named_files(self._config):
            if place[0] in recipe.keys or (place[0] in recipe.settings and place[0] != "import_paths"):
                run_config.set(place, self._new_name(file, member))
        import_paths: list[Path] = []
        for key in recipe.keys:
            spec = self._config.servers[key]
            for field, value in self._new_fields(spec):
                run_config.set(spec.path(*field), value)
            # An entrypoint finds its neighbours by itself.
            own_folder = Path(spec.source.file).parent if spec.source and spec.source.file else None
            roots = [root for root in self._import_roots(key) if root != own_folder]
            import_paths += filter(None, map(self._copy.mirror_of, roots))
        run_config.set(("import_paths",), list(dict.fromkeys(import_paths)) or None)
        for place, value in recipe.changes.items():
            is_dataset = isinstance(value, Path) and value in recipe.datasets
            run_config.set(place, self._new_name(Path(str(value)), "") if is_dataset else value)
        return run_config

    def _new_name(self, file: Path, member: str) -> Path | str:
        if shipped := shipped_name(file):
            return shipped + member
        if absolute_pattern(str(file)):
            return place_of_pattern(self._copy, file)
        return Path(f"{self._copy.place_of(file) or file}{member}")

    def _new_fields(self, spec: ServerSpec) -> Iterator[tuple[KeyPath, object]]:
        """Yield the fields that name a file or a model, apart from the paths that the config sets."""
        fingerprint = self._servers[spec.key].fingerprint
        for field, value in leaves(spec.fields):
            entry = fingerprint.places.get(".".join(map(str, field)))
            if entry and field not in spec.found_paths and field != ("revision",):
                yield field, self._new_name(Path(os.path.realpath(value)), "")
        for field, found in spec.found_paths.items():
            # A path that is a field's default would be looked for in the next working folder.
            is_default = len(field) == 1 and field[0] not in spec.fields and field[0] in fingerprint.places
            if is_default and (place := self._copy.place_of(Path(found))):
                yield field, place
        commit = fingerprint.values.get("revision" + DIGEST)
        # The one field would name a revision of a separate tokenizer too.
        if commit and not spec.fields.get("tokenizer"):
            yield ("revision",), commit
        if spec.source and spec.source.pickled:
            yield ("entrypoint",), self._add_class(spec.key, spec.source.pickled)

    def _add_class(self, key: str, pickled: PickledClass) -> Path:
        data = base64.b64decode(pickled.data)
        original_source = textwrap.dedent(pickled.source).encode(errors="replace")
        secrets = {*pickled.secrets, *self._redactor.secrets_in(original_source, Path("source.py"))}
        source = without(secrets, original_source)
        cleaned = self._redactor.cleaned_pickle(data, secrets)
        if cleaned != data:
            self._notes.append(f"the run's copy of the class of '{key}' has asterisks where that has a secret")
            digest = f"{pickled.digest} without its secrets"
            pickled = dataclasses.replace(pickled, data=base64.b64encode(cleaned).decode(), digest=digest)
        if source:
            self._copy.add_made(f"{key}.class.txt", source)
        return self._copy.add_made(key + SUFFIX, dataclasses.replace(pickled, source=source.decode()).as_file())


def _is_program(name: str, file: WatchedPath) -> bool:
    is_of_mcp = name.startswith("mcp_servers.") and ": " in name
    return file.path.endswith(".py") or name.startswith(MODULE) or is_of_mcp


def _write_config(recipe: Recipe, text: str) -> None:
    if recipe.file.exists() and not (recipe.owns_file or is_run_config(recipe.file)):
        raise FileExistsError(f"{recipe.file} exists, and no run wrote it")
    with atomic_write(recipe.file) as file:
        file.write(text.encode(errors="backslashreplace"))
