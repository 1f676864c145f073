"""The copy of the user's files in a run's folder. It keeps their layout, so that they still find each other."""

import contextlib
import hashlib
import itertools
import json
import os
import re
import shutil
from collections.abc import Callable, Collection, Iterable
from pathlib import Path

from ng_core.atomic import atomic_write
from ng_core.config.standalone import shipped_name
from ng_core.config.tree import display
from ng_core.config.user_modules import imported_by
from ng_core.digests import files_behind
from ng_core.jsontext import loads
from rollmesh.handover.neighbours import neighbours_of, plugins_of
from rollmesh.handover.redaction import REMOVED, Redactor, is_env_file, is_secret_file, without

# It lists the files of the copy, and shows that the folder is ours.
MANIFEST = ".rollmesh_files.json"
# A larger file is data, and is not searched for secrets of unknown value.
_MAX_TEXT_BYTES = 2**20
_SAVED_TASKS = re.compile(r"tasks_[0-9a-f]{16}\.jsonl")


def copy_folder_at(wanted: Path) -> Path:
    """A folder of that name may be the user's own. The copy then takes the next free name."""
    candidates = itertools.chain([wanted], (wanted.with_name(f"{wanted.name}_{n}") for n in itertools.count(2)))
    return next(folder for folder in candidates if not os.path.lexists(folder) or (folder / MANIFEST).is_file())


class FileCopy:
    """Code is read when it is added, which is before its servers start. Nothing is written until `write`."""

    def __init__(
        self, folder: Path, code_folders: Collection[Path], redactor: Redactor, max_bytes: int, results: Collection[str]
    ) -> None:
        """`code_folders` are those that Python files lie in or are imported from. `results` are never copied."""
        self.folder = folder
        self._root = _root_of(code_folders)
        self._redactor = redactor
        self._bytes_left = max_bytes
        self._results = {*results, str(folder)}
        # By the original: its contents, or None for a file that is copied as it is.
        self._files: dict[Path, bytes | None] = {}
        self._made: dict[Path, bytes] = {}
        self._whole: set[Path] = set()
        # By their places in the copy.
        self._attached: dict[Path, Path] = {}
        # Why each file or folder is not copied.
        self.left_out: dict[Path, str] = {}
        # The originals whose copies lack a secret, and those that lacked one already.
        self.redacted: list[Path] = []
        self.incomplete: list[Path] = []

    def add_code(self, file: Path) -> None:
        if file in self._files or shipped_name(file):
            return
        source = file.read_bytes()
        self._add_text(file, source)
        neighbours = neighbours_of(file, source)
        for neighbour in sorted(neighbours):
            self._add_neighbour(neighbour)
        # A fingerprint knows of these only once they are loaded, and so not of what they import.
        loaded_later = sorted(plugins_of(file, source) | {path for path in neighbours if path.suffix == ".py"})
        for module in (*loaded_later, *imported_by(loaded_later, [file.parent]).values()):
            self.add_code(module)

    def add_data(self, path: Path, attachments: Callable[[], dict[str, Path]] = dict) -> None:
        """Data is copied whole and unchanged, or not at all. `attachments` gives files that must lie beside it."""
        if path in self._whole or path in self._files or path in self.left_out or shipped_name(path):
            return
        if self._is_saved_tasks(path):
            self._whole.add(path)
            return
        files = self._files_within_budget(path)
        if files is None:
            return
        for file in files:
            is_secret = is_env_file(file) if file == path else _has_secret_name(file, path)
            if is_secret or self._redactor.is_in(file):
                self.left_out[path] = "it holds a secret" if file == path else f"{file.name} in it may hold a secret"
                return
        beside = self._target(path).parent
        attached = {Path(os.path.normpath(beside / name)): file for name, file in attachments().items()}
        size = sum(file.stat().st_size for file in (*files, *attached.values()))
        if size > self._bytes_left:
            self.left_out[path] = "it would pass max_copy_bytes with the files that it names"
            return
        if not all(target.is_relative_to(self.folder) for target in attached):
            self.left_out[path] = "it names files above its own folder"
            return
        self._bytes_left -= size
        self._attached |= attached
        for file in files:
            self._files.setdefault(file, None)
        self._whole.add(path)

    def add_made(self, name: str, contents: bytes) -> Path:
        """Add a file that has no original, and return its place."""
        self._made[self.folder / name] = contents
        return self.folder / name

    def place_of(self, original: Path) -> Path | None:
        """Return where a file or folder is in the copy. A folder is there if all that the run uses of it is."""
        if original in self._whole or original in self._files:
            return self._target(original)
        if any(path.is_relative_to(original) for path in self.left_out):
            return None
        return self.mirror_of(original)

    def mirror_of(self, folder: Path) -> Path | None:
        """Return the folder that has the copies of this one's files, if there are any."""
        holds_copies = any(file.is_relative_to(folder) for file in self._files)
        return self._target(folder) if holds_copies and folder.is_relative_to(self._root) else None

    def write(self) -> None:
        """Files of an earlier copy go, but none that anyone else has put there."""
        sources = self._attached | {self._target(original): original for original in self._files}
        names = {str(target.relative_to(self.folder)) for target in (*sources, *self._made)}
        earlier = self._listed()
        if not (names or earlier):
            return
        self.folder.mkdir(parents=True, exist_ok=True)
        self._list(names | earlier)
        for target, original in sources.items():
            # A run that was started from this copy may have had its secrets put back, which we must not undo.
            if target != original:
                _write(target, self._files.get(original), original)
        for target, contents in self._made.items():
            _write(target, contents, None)
        for name in earlier - names:
            (self.folder / name).unlink(missing_ok=True)
        self._list(names)

    def _add_text(self, file: Path, contents: bytes) -> None:
        cleaned = without(self._redactor.secrets_in(contents, file), contents)
        self._files[file] = cleaned
        if cleaned != contents and not file.is_relative_to(self.folder):
            self.redacted.append(file)
        if REMOVED in contents:
            self.incomplete.append(file)

    def _add_neighbour(self, path: Path) -> None:
        for file in self._files_within_budget(path) or ():
            size = file.stat().st_size
            if file in self._files:
                continue
            if _has_secret_name(file, path.parent):
                self.left_out[file] = "it may hold a secret"
            elif size <= _MAX_TEXT_BYTES and b"\0" not in (contents := file.read_bytes()):
                self._add_text(file, contents)
                self._bytes_left -= size
            else:
                self.add_data(file)

    def _files_within_budget(self, path: Path) -> list[Path] | None:
        files = [Path(file) for file in files_behind(path, self._results).values()]
        if sum(file.stat().st_size for file in files) > self._bytes_left:
            self.left_out[path] = "it would pass max_copy_bytes"
            return None
        return files

    def _target(self, original: Path) -> Path:
        if original.is_relative_to(self.folder) or self._is_saved_tasks(original):
            return original
        if original.is_relative_to(self._root):
            return self.folder / original.relative_to(self._root)
        # Data from elsewhere keeps the layout below the outermost folder that was added.
        top = min((path for path in self._whole if original.is_relative_to(path)), default=original)
        origin = hashlib.sha256(os.fsencode(top.parent)).hexdigest()[:8]
        return self.folder / f"from_{origin}" / original.relative_to(top.parent)

    def _is_saved_tasks(self, file: Path) -> bool:
        """Rows that Python code gave are in the run's folder already."""
        return file.parent == self.folder.parent and bool(_SAVED_TASKS.fullmatch(file.name))

    def _listed(self) -> set[str]:
        with contextlib.suppress(OSError, ValueError, TypeError):
            names = loads((self.folder / MANIFEST).read_bytes())
            inside = self.folder.resolve()
            return {name for name in names if inside in (self.folder / name).resolve().parents}
        return set()

    def _list(self, names: Iterable[str]) -> None:
        with atomic_write(self.folder / MANIFEST) as file:
            file.write(json.dumps(sorted(names), indent=0).encode())


def describe_left_out(copy: FileCopy) -> list[str]:
    return [f"{display(path)} is not copied into the run, because {why}" for path, why in copy.left_out.items()]


def _root_of(code_folders: Collection[Path]) -> Path:
    """Return the folder that the copy mirrors: an earlier copy, else the working folder, else the code's own."""
    if not code_folders:
        return Path.cwd()
    common = Path(os.path.commonpath(list(code_folders)))
    for folder in (common, *common.parents):
        if os.path.isfile(folder / MANIFEST):
            return folder
    return Path.cwd() if common.is_relative_to(Path.cwd()) else common


def _has_secret_name(file: Path, folder: Path) -> bool:
    return any(
        is_secret_file(Path(part)) for part in file.relative_to(folder if folder.is_dir() else file.parent).parts
    )


def _write(target: Path, contents: bytes | None, original: Path | None) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    mode = (original.stat().st_mode & 0o777) | 0o600 if original and original.exists() else 0o666
    with atomic_write(target, mode=mode) as file:
        if contents is not None:
            file.write(contents)
        elif original:
            with original.open("rb") as source:
                shutil.copyfileobj(source, file)
