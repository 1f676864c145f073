"""Where a run came from: Rollmesh's version, the command, the git commit, the packages and the models."""

import contextlib
import os
import platform
import re
import shlex
import subprocess
import sys
from collections.abc import Collection, Iterable
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path

from ng_core.client.directory import ServerInstance
from ng_core.config.embedded_secrets import embedded_secrets, mask_embedded
from ng_core.config.overrides import parse_override
from ng_core.config.tree import Unreadable, leaves
from ng_core.fingerprint import DIGEST
from ng_core.jsontext import Json
from ng_core.scrubbing import MASK, Scrubber
from ng_core.secret_names import is_secret_name
from rollmesh.handover.redaction import keys_in

_GIT_SECONDS = 10
_INSTALLED = re.compile(r"([^-]+)-([^-]+)(?:-py[\d.]+)?\.(?:dist|egg)-info")


def provenance_of(servers: Iterable[ServerInstance], code: Collection[Path], scrub: Scrubber) -> Json:
    """`code` has the user's Python files, whose repository counts before that of the working folder."""
    return {
        "rollmesh_version": metadata.version("rollmesh"),
        "started": datetime.now(UTC).isoformat(timespec="seconds"),
        "command": command_without_secrets(sys.argv, scrub),
        "git": _git_state(code),
        "python": platform.python_version(),
        "models": {
            server.process_name: _model_of(server, scrub)
            for server in servers
            if server.server_type == "responses_api_models"
        },
        "packages": _packages(),
    }


def continued(first: Json, now: Json) -> Json:
    """Return the record of a resumed run: that of its first start, with what each later start did differently."""
    if not first:
        return now
    changes = {name: value for name, value in now.items() if value != first.get(name)}
    return first | {"resumed": [*first.get("resumed", []), changes]}


def command_without_secrets(argv: list[str], scrub: Scrubber) -> str:
    """A script's own flags may hold keys too, and so may an override that a later one has replaced."""
    program, *arguments = argv or ["python"]
    tree = {"args": [_word_without_secrets(word, scrub) for word in arguments]}
    return shlex.join([Path(program).name or "python", *mask_embedded(tree, embedded_secrets(tree))["args"]])


def _word_without_secrets(word: str, scrub: Scrubber) -> str:
    with contextlib.suppress(Unreadable):
        override = parse_override(word)
        for path, value in leaves(override.value, override.path):
            names = [name for name in path if isinstance(name, str)]
            is_named = is_secret_name(names[-1], variable=len(names) == 1)
            if value and "${" not in str(value) and (is_named or str(value) in scrub.secrets):
                return f"{word.partition('=')[0]}={MASK}"
    return Scrubber(keys_in(word))(scrub(word))


def _model_of(server: ServerInstance, scrub: Scrubber) -> Json:
    values = server.fingerprint.values
    name = values.get("model_name")
    return {
        "implementation": server.name,
        "model_name": scrub(name) if isinstance(name, str) else None,
        # The commit of a model from the Hub, and the digest of one in a folder.
        "revision": values.get("revision" + DIGEST),
        "digest": values.get("model's folder" + DIGEST),
    }


def _git_state(code: Collection[Path]) -> Json:
    for folder in dict.fromkeys([*(file.parent for file in code), Path.cwd()]):
        if commit := _git(folder, "rev-parse", "--verify", "HEAD"):
            top = _git(folder, "rev-parse", "--show-toplevel") or ""
            own = [str(file) for file in code if file.is_relative_to(top)]
            # Results lie about untracked, so of the untracked files only the run's code counts.
            edits = _git(folder, "status", "--porcelain", "--untracked-files=no")
            additions = _git(folder, "ls-files", "--others", "--", *own) if own else ""
            return {"commit": commit, "dirty": None if edits is None else bool(edits or additions)}
    return {"commit": None, "dirty": None}


def _git(folder: Path, *arguments: str) -> str | None:
    command = ["git", "--no-optional-locks", "--literal-pathspecs", "-c", "core.fsmonitor=false", *arguments]
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        output = subprocess.check_output(
            command, cwd=folder, stdin=subprocess.DEVNULL, stderr=subprocess.DEVNULL, timeout=_GIT_SECONDS
        )
        return os.fsdecode(output).strip()
    return None


def _packages() -> dict[str, str]:
    """The folders' names say it all. Parsing each package's metadata would slow every start."""
    versions: dict[str, str] = {}
    for folder in sys.path:
        with contextlib.suppress(OSError):
            for match in filter(None, map(_INSTALLED.fullmatch, os.listdir(folder or "."))):
                versions.setdefault(re.sub(r"[_.]+", "-", match[1]).lower(), match[2])
    return dict(sorted(versions.items()))
