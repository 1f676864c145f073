"""What the Compose file says. Parts that services share are one object, which YAML writes once."""

import os
import re
from pathlib import Path

from ng_cli.compose.mounts import RESULTS, literal, outputs, user_mounts
from ng_core.addresses import HEAD, http_url
from ng_core.config.implementations import load_class
from ng_core.config.layers import ENV_FILE
from ng_core.config.load import MeshConfig
from ng_core.config.overrides import Override
from ng_core.config.servers import ServerSpec
from ng_core.config.settings import LOOPBACK, HeadSettings
from ng_core.config.tree import leaves
from ng_core.errors import UsageError
from ng_core.jsontext import Json, dumps

_ANY, _ENGINE_PORT, _SOCKET = "0.0.0.0", 30000, "/var/run/docker.sock"
_ENGINE_IMAGES = {"sglang_model": "lmsysorg/sglang:v0.5.23", "vllm_model": "vllm/vllm-openai:v0.35.0"}
_LAUNCH_FIELDS = ("launch", "engine_args", "engine_env", "engine_python")
_PROXIES = ["HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY", "http_proxy", "https_proxy", "no_proxy"]
_DOWNLOADS = [*_PROXIES, "SSL_CERT_FILE", "HF_TOKEN", "HF_ENDPOINT", "HF_HUB_OFFLINE", "HF_HUB_DISABLE_XET"]
_DOWNLOADS += ["HF_HUB_DOWNLOAD_TIMEOUT", "HF_HUB_ETAG_TIMEOUT"]
_KEYS = ["NG_MESH_TOKEN", "OPENAI_API_KEY", "OPENAI_BASE_URL", "TAVILY_API_KEY", "DEV_NODE_URL", "DEV_NODE_TOKEN"]
_TRACKER_KEYS = ["WANDB_API_KEY", "WANDB_BASE_URL", "SWANLAB_API_KEY"]
# Every device, so that `cuda:1` and a tensor-parallel size mean what they do on the host.
_GPUS = {"resources": {"reservations": {"devices": [{"driver": "nvidia", "count": "all", "capabilities": ["gpu"]}]}}}
# Not urllib, which would ask a proxy.
_PROBE = (
    'import http.client as h; c = h.HTTPConnection("127.0.0.1", {}); c.request("GET", "/health"); '
    "assert c.getresponse().status == 200"
)


class Stack:
    def __init__(self, config: MeshConfig, arguments: list[str], overrides: list[Override], context: str, user: str):
        self._config, self._options, self._context = config, config.settings.compose, context
        self._own = {key: spec for key, spec in config.servers.items() if not spec.valid.url}
        self._ports = _ports(self._own, config.settings.head_server.port or HeadSettings().port)
        self._engines = [key for key, spec in self._own.items() if _launches_an_engine(spec)]
        names = [*map(_host, self._ports), *map(_engine_host, self._engines)]
        if clash := next((name for name in names if names.count(name) > 1), None):
            raise UsageError(f"two services would be named '{clash}'; give that server another key")
        workdir = self._options.workdir or str(Path.cwd())
        certificates = "${SSL_CERT_FILE:-/dev/null}:${SSL_CERT_FILE:-/run/no_certificates}:ro"
        self._volumes = ["models:/models", f"results:{RESULTS}", certificates, *user_mounts(config, overrides, workdir)]
        self._container = {"user": f"${{NG_USER:-{user}}}", "init": True, "restart": "unless-stopped"}
        self._container |= {"working_dir": literal(workdir)}
        self._server = self._container | {
            "entrypoint": ["ng_serve", *map(literal, [*arguments, *self._placing()])],
            "environment": self._environment(),
            "volumes": ["token:/token", *self._volumes],
            "secrets": [ENV_FILE],
            "extra_hosts": ["host.docker.internal:host-gateway"],
        }

    def file(self) -> Json:
        services = {_host(key): self._service(key) for key in self._ports}
        services |= {_engine_host(key): self._engine(self._own[key]) for key in self._engines}
        # Compose refuses to start if a secret's file is missing.
        secret = f"./{ENV_FILE}" if Path(ENV_FILE).is_file() else os.devnull
        return {
            "services": services,
            "volumes": {name: {} for name in ("token", "models", "results")},
            "secrets": {ENV_FILE: {"file": f"${{NG_ENV_FILE:-{secret}}}"}},
        }

    def _placing(self) -> list[str]:
        """Every server is told every address, so none depends on another's having started."""
        port = self._ports[HEAD][0]
        placing = [f"+{HEAD}={{host:{_ANY},port:{port},url:{http_url(HEAD, port)},gateway:true}}"]
        folders = {"output_dir": Path(RESULTS)} | outputs(self._config)
        for key, spec in self._own.items():
            urls = ",".join(http_url(_host(key), port) for port in self._ports[key])
            placing.append(f"+{key}={{host:{_ANY},port:{self._ports[key][0]},public_url:[{urls}]}}")
            if spec.kind == "trainer_server":
                run = (getattr(spec.valid, name, "") for name in ("experiment_name", "trial_name"))
                folders.setdefault(f"{key}.output_dir", Path(RESULTS, *run))
            if _is_sandbox(spec):
                placing.append(f"+{key}.provider=docker")
            if key in self._engines:
                placing += [f"~{key}.{name}" for name in _LAUNCH_FIELDS if name in spec.fields]
                placing.append(f"+{key}.base_url={http_url(_engine_host(key), _ENGINE_PORT)}")
        return placing + [f"+{name}={_quoted(str(path))}" for name, path in folders.items()]

    def _environment(self) -> list[str]:
        """Names alone, which Compose fills in as it starts."""
        written = " ".join(str(value) for _, value in leaves(self._config.tree.plain()))
        names = dict.fromkeys([*_DOWNLOADS, *_KEYS, *_TRACKER_KEYS, *re.findall(r"\$\{\s*oc\.env:\s*(\w+)", written)])
        if not (engines := ",".join(map(_engine_host, self._engines))):
            return list(names)
        direct = f"{engines},${{NO_PROXY:-}},${{no_proxy:-}}"
        return [f"{name}={direct}" if name.lower() == "no_proxy" else name for name in names]

    def _service(self, key: str) -> Json:
        spec, ports = self._own.get(key), self._ports[key]
        service = {"build": self._build(spec), "command": [f"+server={key}"], **self._server, **self._health(ports[0])}
        if spec is None or spec.kind == "responses_api_agents":
            service["ports"] = [f"{LOOPBACK}:{port}:{port}" for port in ports]
        if spec is None:
            return service
        device = str(getattr(spec.valid, "device", ""))
        if device.startswith("cuda") or (device == "auto" and self._options.gpus):
            service |= {"deploy": _GPUS, "shm_size": "16gb"}
        if spec.kind == "trainer_server":
            # A new start would overwrite again, and stopping saves a checkpoint.
            restart = "no" if getattr(spec.valid, "overwrite", False) else "on-failure:3"
            service |= {"profiles": ["train"], "restart": restart, "stop_grace_period": "10m"}
        if _is_sandbox(spec):
            group = os.stat(_SOCKET).st_gid if os.path.exists(_SOCKET) else 0
            # With the host's process ids and a lasting name, a new server can tell what a dead one has left.
            service |= {"pid": "host", "hostname": "rollmesh-sandbox", "group_add": [f"${{NG_DOCKER_GROUP:-{group}}}"]}
            service["volumes"] = [*service["volumes"], f"{_SOCKET}:{_SOCKET}"]
        return service

    def _build(self, spec: ServerSpec | None) -> Json:
        extras = set(spec.valid.extras() if spec else ()) - {"sglang"}
        if spec and _is_sandbox(spec):
            extras.add("docker")
        if spec and spec.kind == "trainer_server":
            extras.add("hub")
        arguments = ["BASE_IMAGE=${NG_BASE_IMAGE:-python:3.13-slim-trixie}", f"EXTRAS={','.join(sorted(extras))}"]
        target = "full" if "local" in extras else "slim"
        return {"context": literal(self._context), "target": target, "args": [*arguments, *_PROXIES[:3]]}

    def _health(self, port: int) -> Json:
        test, start = ["CMD", "python3", "-Sc", _PROBE.format(port)], f"{self._config.settings.startup_timeout:.0f}s"
        return {"healthcheck": {"test": test, "interval": "10s", "timeout": "10s", "start_period": start}}

    def _engine(self, spec: ServerSpec) -> Json:
        assert spec.source
        command, variables = load_class(spec.source).engine_type.command(spec.valid, _ENGINE_PORT)  # type: ignore[attr-defined]
        command[command.index(LOOPBACK)] = _ANY
        variables |= {"HOME": "/tmp", "USER": "rollmesh", "HF_HOME": "/models"} | getattr(spec.valid, "engine_env", {})
        passed = [name for name in _DOWNLOADS if name not in variables]
        return self._container | {
            "image": literal(self._options.engine_image or _ENGINE_IMAGES[spec.source.name]),
            "entrypoint": ["python3", *map(literal, command)],
            "environment": [*passed, *(literal(f"{name}={value}") for name, value in variables.items())],
            "volumes": self._volumes,
            "shm_size": "16gb",
            **({} if self._options.gpus is False else {"deploy": _GPUS}),
            **self._health(_ENGINE_PORT),
        }


def _ports(servers: dict[str, ServerSpec], head: int) -> dict[str, range]:
    """No two are alike, so a call to a stale address can't reach another server."""
    ports = {HEAD: range(head, head + 1)}
    for key, spec in sorted(servers.items(), key=lambda item: not item[1].valid.port):
        taken = {port for others in ports.values() for port in others}
        first, count = spec.valid.port or head + 1, spec.valid.replicas
        while taken.intersection(range(first, first + count)):
            first += 1
        if first + count > 65536:
            raise UsageError(f"no port is left for '{key}'; choose a lower +head_server.port")
        ports[key] = range(first, first + count)
    return ports


def _host(key: str) -> str:
    return key.lower()


def _engine_host(key: str) -> str:
    return f"{_host(key)}_engine"


def _quoted(text: str) -> str:
    return dumps(text).decode().replace("${", "\\\\${")


def _is_sandbox(spec: ServerSpec) -> bool:
    return bool(spec.source and spec.source.name == "sandbox" and not spec.source.file)


def _launches_an_engine(spec: ServerSpec) -> bool:
    return bool(spec.source and spec.source.name in _ENGINE_IMAGES and getattr(spec.valid, "launch", False))
