"""`ng_compose`: refuse what can't run in containers, write the file, and make its output folders."""

import json
import logging
import os
import re
from importlib.metadata import distribution
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import yaml

from ng_cli.compose.mounts import outputs, written_by
from ng_cli.compose.services import Stack
from ng_cli.console import Terminal
from ng_core.config.cluster import visible_gpus
from ng_core.config.implementations import NEMO_GYM_SERVER
from ng_core.config.load import MeshConfig
from ng_core.config.overrides import parse_override
from ng_core.config.paths import PACKAGE_ROOT
from ng_core.config.secrets import is_secret_name
from ng_core.config.tree import leaves
from ng_core.protocol.errors import UsageError

logger = logging.getLogger(__name__)
_HEADER = "# Written by ng_compose, which replaces this file. Put changes of your own in an override file.\n"
_LOCAL_URL = re.compile(r"https?://(localhost|127\.[\d.]+|\[::1\])([:/]|$)")
_IMAGE_USER = "1000:1000"


class _Dumper(yaml.SafeDumper):
    def represent_list(self, items: Any) -> yaml.SequenceNode:
        return self.represent_sequence("tag:yaml.org,2002:seq", items, flow_style=len(str(items)) < 120)


_Dumper.add_representer(list, _Dumper.represent_list)


async def compose(config: MeshConfig, terminal: Terminal, arguments: list[str]) -> int:
    options = config.settings.compose
    overrides = list(map(parse_override, arguments))
    if all(spec.valid.url for spec in config.servers.values()):
        raise UsageError('there are no servers to run; pass "+config_paths=[configs/quickstart.yaml]" or your own')
    for override in overrides:
        if any(_is_secret(config, value) for _, value in leaves(override.value)):
            raise UsageError(f"+{'.'.join(override.path)} would put a secret in {options.file}; set it in env.yaml")
    _check_servers(config)
    user = options.user or (f"{os.getuid()}:{os.getgid()}" if os.getuid() else _IMAGE_USER)
    kept = [text for text, override in zip(arguments, overrides, strict=True) if override.path[0] != "compose"]
    content = Stack(config, kept, overrides, options.build_context or _source(), user).file()
    file = Path(options.file)
    try:
        if file.exists() and not file.read_bytes().startswith(_HEADER.encode()):
            raise UsageError(f"{file} exists and is not from ng_compose; choose another name with +compose.file")
        # Docker would make them for root.
        for folder in sorted(_missing_folders(config)):
            folder.mkdir(parents=True)
            if os.getuid() == 0:
                os.chown(folder, *map(int, user.split(":")))
        file.write_text(_HEADER + yaml.dump(content, Dumper=_Dumper, sort_keys=False, width=2**30))
    except OSError as error:
        raise UsageError(f"can't write {error.filename}: {error.strerror}") from None
    terminal.say(f"Wrote {file}, with {', '.join(content['services'])}. Start it with: docker compose -f {file} up")
    return 0


def _missing_folders(config: MeshConfig) -> set[Path]:
    written = (written_by(config, spec) for spec in config.servers.values() if not spec.valid.url)
    return {folder for folder in set(outputs(config).values()).union(*written) if not folder.exists()}


def _is_secret(config: MeshConfig, value: object) -> bool:
    return str(value) in config.scrub.secrets or config.scrub(str(value)) != str(value)


def _check_servers(config: MeshConfig) -> None:
    if config.placement and (visible := visible_gpus()) != [str(index) for index in range(len(visible))]:
        raise UsageError("Docker goes by the machine's GPU numbers; unset CUDA_VISIBLE_DEVICES, and place by those")
    if any(group.env_configs for group in config.settings.cluster.node_groups):
        raise UsageError("a node group's env_configs do not reach containers; set variables in an override file")
    for key, spec in config.servers.items():
        if spec.valid.python and not spec.valid.url:
            fix = f"put its libraries in the base image and pass ~{key}.python"
            raise UsageError(f"{key}.python is an interpreter on this machine, which no container has; {fix}")
        if NEMO_GYM_SERVER in spec.fields and not spec.valid.url:
            raise UsageError(f"{key} needs nemo_gym_python, an interpreter that no container has; use ng_run")
        for path, value in leaves(spec.fields):
            named = path[0] == "engine_env" and is_secret_name(path[-1], variable=True)
            flag = str(value).partition("=")[0]
            named |= path[0] == "engine_args" and flag.startswith("--") and is_secret_name(flag)
            if path[0] in ("engine_args", "engine_env") and (named or _is_secret(config, value)):
                fix = "leave it out, and give it to the engine's service in an override file"
                raise UsageError(f"{key}.{path[0]} would put a secret in {config.settings.compose.file}; {fix}")
            if path[0] != "public_url" and _LOCAL_URL.match(str(value)):
                logger.warning("%s.%s: in a container, this machine is host.docker.internal", key, path[0])


def _source() -> str:
    """Where the Dockerfile is: in this checkout, else where pip took the package from."""
    folder = PACKAGE_ROOT
    if not (folder / "Dockerfile").exists():
        origin = json.loads(distribution("rollmesh").read_text("direct_url.json") or '{"url": ""}')
        if origin["url"].startswith("https:") and "vcs_info" in origin:
            return f"{origin['url'].removesuffix('.git')}.git#{origin['vcs_info']['commit_id']}"
        folder = Path(unquote(origin["url"].removeprefix("file://")) or PACKAGE_ROOT)
    if not (folder / "Dockerfile").exists():
        raise UsageError("the images are built from Rollmesh's source; name its folder with +compose.build_context")
    return "." if folder == Path.cwd() else str(folder)
