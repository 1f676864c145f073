"""What the Compose file says. Parts that services share are one object, which YAML writes once."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from models_servers.tokens.engine_process import device_slices
from ng_cli.compose.mounts import RESULTS, literal, outputs, user_mounts
from ng_cli.compose.wiring import ENGINE_IMAGES, ENGINE_PORT, EVERYWHERE, Wiring, is_sandbox
from ng_core.config.implementations import extras_of, load_class
from ng_core.config.layers import ENV_FILE
from ng_core.config.load import MeshConfig
from ng_core.config.overrides import Override
from ng_core.config.servers import ServerSpec
from ng_core.config.settings import LOOPBACK
from ng_core.config.tree import leaves
from ng_core.jsontext import Json, dumps

_SOCKET = "/var/run/docker.sock"
_PROXIES = ["HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY", "http_proxy", "https_proxy", "no_proxy"]
# An engine calls itself as it starts.
_DIRECT = ("NO_PROXY", "no_proxy")
_DOWNLOADS = [*_PROXIES, "SSL_CERT_FILE", "HF_TOKEN", "HF_ENDPOINT", "HF_HUB_OFFLINE", "HF_HUB_DISABLE_XET"]
_DOWNLOADS += ["HF_HUB_DOWNLOAD_TIMEOUT", "HF_HUB_ETAG_TIMEOUT"]
_KEYS = ["NG_MESH_TOKEN", "OPENAI_API_KEY", "OPENAI_BASE_URL", "TAVILY_API_KEY", "DEV_NODE_URL", "DEV_NODE_TOKEN"]
_TRACKER_KEYS = ["WANDB_API_KEY", "WANDB_BASE_URL", "SWANLAB_API_KEY"]
# Every device, so that `cuda:1` and a placement mean what they do on the host.
_GPUS = {"resources": {"reservations": {"devices": [{"driver": "nvidia", "count": "all", "capabilities": ["gpu"]}]}}}
# Not urllib, which would ask a proxy.
_PROBE = (
    'import http.client as h; c = h.HTTPConnection("127.0.0.1", {}); c.request("GET", "/health"); '
    "assert c.getresponse().status == 200"
)


class Stack:
    def __init__(self, config: MeshConfig, arguments: list[str], overrides: list[Override], context: str, user: str):
        self._config, self._options, self._context = config, config.settings.compose, context
        self._wiring = Wiring(config)
        workdir = self._options.workdir or str(Path.cwd())
        certificates = "${SSL_CERT_FILE:-/dev/null}:${SSL_CERT_FILE:-/run/no_certificates}:ro"
        self._volumes = ["models:/models", f"results:{RESULTS}", certificates, *user_mounts(config, overrides, workdir)]
        self._container = {"user": f"${{NG_USER:-{user}}}", "init": True, "restart": "unless-stopped"}
        self._container |= {"working_dir": literal(workdir)}
        # Or the name of a service that is down could lead to a host outside, which would get the mesh token.
        self._container |= {"dns_search": "."}
        self._server = self._container | {
            "entrypoint": ["ng_serve", *map(literal, [*arguments, *self._wiring.overrides(), *self._folders()])],
            "environment": self._environment(),
            "volumes": ["token:/token", *self._volumes],
            "secrets": [ENV_FILE],
            "extra_hosts": ["host.docker.internal:host-gateway"],
        }

    def file(self) -> Json:
        services = {key.lower(): self._service(key) for key in self._wiring.ports}
        for key in self._wiring.engines:
            services.update(self._engines(self._wiring.servers[key]))
        # Compose refuses to start if a secret's file is missing.
        secret = f"./{ENV_FILE}" if Path(ENV_FILE).is_file() else os.devnull
        return {
            "services": services,
            "volumes": {name: {} for name in ("token", "models", "results")},
            "secrets": {ENV_FILE: {"file": f"${{NG_ENV_FILE:-{secret}}}"}},
        }

    def _folders(self) -> list[str]:
        """Overrides that send all output to where it can be written."""
        folders = {"output_dir": Path(RESULTS)} | outputs(self._config)
        for key, spec in self._wiring.servers.items():
            if spec.kind == "trainer_server":
                run = (getattr(spec.valid, name, "") for name in ("experiment_name", "trial_name"))
                folders.setdefault(f"{key}.output_dir", Path(RESULTS, *run))
        return [f"+{name}={dumps(str(path)).decode()}".replace("${", r"\\${") for name, path in folders.items()]

    def _environment(self) -> list[str]:
        """Names alone, which Compose fills in as it starts."""
        written = " ".join(str(value) for _, value in leaves(self._config.tree.plain()))
        names = dict.fromkeys([*_DOWNLOADS, *_KEYS, *_TRACKER_KEYS, *re.findall(r"\$\{\s*oc\.env:\s*(\w+)", written)])
        if not (engines := ",".join(name for names in self._wiring.engines.values() for name in names)):
            return list(names)
        direct = f"{engines},${{NO_PROXY:-}},${{no_proxy:-}}"
        return [f"{name}={direct}" if name.lower() == "no_proxy" else name for name in names]

    def _service(self, key: str) -> Json:
        spec, ports = self._wiring.servers.get(key), self._wiring.ports[key]
        service = {"build": self._build(spec), "command": [f"+server={key}"], **self._server, **self._health(ports[0])}
        if spec is None or spec.kind == "responses_api_agents":
            service["ports"] = [f"{LOOPBACK}:{port}:{port}" for port in ports]
        if spec is None:
            return service
        device = str(getattr(spec.valid, "device", ""))
        placed = self._wiring.gpus.get(key) and key not in self._wiring.engines
        if placed or device.startswith("cuda") or (device == "auto" and self._options.gpus):
            service |= {"deploy": _GPUS, "shm_size": "16gb"}
        if spec.kind == "trainer_server":
            # A new start would overwrite again, and stopping saves a checkpoint.
            restart = "no" if getattr(spec.valid, "overwrite", False) else "on-failure:3"
            service |= {"profiles": ["train"], "restart": restart, "stop_grace_period": "10m"}
        if is_sandbox(spec):
            group = os.stat(_SOCKET).st_gid if os.path.exists(_SOCKET) else 0
            # With the host's process ids and a lasting name, a new server can tell what a dead one has left.
            service |= {"pid": "host", "hostname": "rollmesh-sandbox", "group_add": [f"${{NG_DOCKER_GROUP:-{group}}}"]}
            service["volumes"] = [*service["volumes"], f"{_SOCKET}:{_SOCKET}"]
        return service

    def _build(self, spec: ServerSpec | None) -> Json:
        extras = set(extras_of(spec.valid) if spec else ()) - {"sglang"}
        if spec and is_sandbox(spec):
            extras.add("docker")
        if spec and spec.kind == "trainer_server":
            extras.add("hub")
        arguments = ["BASE_IMAGE=${NG_BASE_IMAGE:-python:3.13-slim-trixie}", f"EXTRAS={','.join(sorted(extras))}"]
        target = "full" if "local" in extras else "slim"
        return {"context": literal(self._context), "target": target, "args": [*arguments, *_PROXIES[:3]]}

    def _health(self, port: int) -> Json:
        test, start = ["CMD", "python3", "-Sc", _PROBE.format(port)], f"{self._config.settings.startup_timeout:.0f}s"
        return {"healthcheck": {"test": test, "interval": "10s", "timeout": "10s", "start_period": start}}

    def _engines(self, spec: ServerSpec) -> Iterator[tuple[str, Json]]:
        assert spec.source
        config: Any = spec.valid
        implementation: Any = load_class(spec.source)
        command, variables = implementation.engine_type.command(config, ENGINE_PORT)
        command[command.index(LOOPBACK)] = EVERYWHERE
        variables |= {"HOME": "/tmp", "USER": "rollmesh", "HF_HOME": "/models"} | config.engine_env
        if spec.key in self._wiring.gpus:
            variables.setdefault("CUDA_VISIBLE_DEVICES", self._wiring.gpus[spec.key])
        visible = variables.get("CUDA_VISIBLE_DEVICES")
        slices = device_slices(visible, config.engines, config.tp_size)
        for name, devices in zip(self._wiring.engines[spec.key], slices, strict=True):
            own = [f"{name}={LOOPBACK},localhost,${{{name}:-}}" for name in _DIRECT if name not in variables]
            own += [literal(f"{name}={value}") for name, value in (variables | devices).items()]
            service = self._container | {
                "image": literal(self._options.engine_image or ENGINE_IMAGES[spec.source.name]),
                "entrypoint": ["python3", *map(literal, command)],
                "environment": [*(name for name in _DOWNLOADS if name not in (*variables, *_DIRECT)), *own],
                "volumes": self._volumes,
                "shm_size": "16gb",
            }
            on_cpu = self._options.gpus is False or visible == ""
            yield name, service | self._health(ENGINE_PORT) | ({} if on_cpu else {"deploy": _GPUS})
