"""Each sandbox mounts a copy of its task's files."""

import copy
import shutil
from pathlib import Path, PurePosixPath

from ng_core.jsontext import Json
from resources_servers.sandbox.compose.project import Project


def with_own_files(project: Project, context: Path, folder: Path) -> Project:
    """The project, with its mounts moved to a copy in `folder`. It blocks."""
    project = copy.deepcopy(project)
    places = [(bind, "source") for service in project.services.values() for bind in _binds(service)]
    places += [(file, "file") for file in (*project.secrets.values(), *project.configs.values()) if "file" in file]
    sources = set()
    for holder, key in places:
        if (path := Path(holder[key]).resolve()).is_relative_to(context):
            source = folder / path.relative_to(context)
            holder[key] = str(source)
            sources.add(source)
    if sources and context.exists():
        shutil.copytree(context, folder, symlinks=True)
    for source in sources:
        if not source.exists():
            source.mkdir(parents=True)
    for service in project.services.values():
        service["volumes"] += _pins(service, sources)
    return project


def _pins(service: Json, sources: set[Path]) -> list[Json]:
    """A mount point can't be replaced.

    A service that can write above another mount's source could otherwise put a link there, which Docker would follow
    on the host when it starts or restarts that mount's container.
    """
    pins = []
    targets = {PurePosixPath(volume["target"]) for volume in service["volumes"]}
    on_the_way = sorted({path for source in sources for path in (source, *source.parents)})
    for bind in _binds(service):
        if bind.get("read_only"):
            continue
        top = PurePosixPath(bind["target"])
        covered = [target for target in targets if top in target.parents]
        for path in on_the_way:
            if Path(bind["source"]) in path.parents:
                target = top / path.relative_to(bind["source"])
                if not any(map(target.is_relative_to, covered)):
                    pins.append({"type": "bind", "source": str(path), "target": str(target)})
    return pins


def _binds(service: Json) -> list[Json]:
    return [volume for volume in service["volumes"] if volume["type"] == "bind"]
