"""What the Compose file says. Each service is given its own files, variables and networks, and no others."""

import hashlib
import os
import re
from collections.abc import Iterable
from pathlib import Path

from ng_cli.compose.brief import SOCKET_FOLDER
from ng_cli.compose.container import CERTIFICATES, DOWNLOADS, MODELS, PROXIES, health_check, with_gpus
from ng_cli.compose.engines import engine_networks, engine_services, inner_network
from ng_cli.compose.files import engine_files, files_of, policy_of
from ng_cli.compose.mounts import RESULTS, WEIGHTS, Mounts, literal, outputs, to_read, written_by
from ng_cli.compose.wiring import CONFIG_SERVICE, Wiring, is_sandbox
from ng_core.config.implementations import extras_of
from ng_core.config.layers import ENV_FILE
from ng_core.config.load import MeshConfig
from ng_core.config.overrides import Override
from ng_core.config.servers import ServerSpec
from ng_core.config.settings import LOOPBACK
from ng_core.config.tree import leaves
from ng_core.jsontext import Json, dumps

_SOCKET = "/var/run/docker.sock"
# These fill in fields, so a server gets them in its brief if they are meant for it.
_KEYS = ["OPENAI_API_KEY", "OPENAI_BASE_URL", "ANTHROPIC_API_KEY", "ANTHROPIC_BASE_URL"]
_KEYS += ["TINKER_API_KEY", "TINKER_BASE_URL", "TAVILY_API_KEY", "DEV_NODE_URL", "DEV_NODE_TOKEN"]
_TRACKER_KEYS = ["WANDB_API_KEY", "WANDB_BASE_URL", "SWANLAB_API_KEY"]
# The extras that install torch, of which all services are to share one copy.
_WITH_TORCH = {"local", "lora", "megatron", "tinker", "gymnasium", "metaworld", "libero", "maniskill", "vla", "smolvla"}
# An ordinary volume would belong to root.
_SOCKET_VOLUME = {"driver_opts": {"type": "tmpfs", "device": "tmpfs", "o": "mode=1777,size=64k"}}


class Stack:
    def __init__(self, config: MeshConfig, arguments: list[str], overrides: list[Override], context: str, user: str):
        self._config = config
        self._options = config.settings.compose
        self._context = context
        self._wiring = Wiring(config)
        self._overrides = overrides
        self._arguments = [*arguments, *self._wiring.overrides(), *self._folders()]
        workdir = self._options.workdir or str(Path.cwd())
        self._mounts = Mounts(config, workdir)
        self._container: Json = {"user": f"${{NG_USER:-{user}}}", "init": True, "restart": "unless-stopped"}
        self._container |= {"working_dir": literal(workdir)}
        # Or the name of a service that is down could lead to a host outside, which would get the mesh token.
        self._container |= {"dns_search": "."}

    def file(self) -> Json:
        services = {CONFIG_SERVICE: self._config_service()}
        services |= {key.lower(): self._server_service(key) for key in self._wiring.ports}
        volumes: Json = {name: {} for name in ("token", "models", "results")}
        volumes |= {_brief_volume(key): _SOCKET_VOLUME for key in self._wiring.ports}
        networks: Json = {}
        for key in self._wiring.engines:
            services |= self._engines(self._wiring.servers[key])
            volumes[_weights_volume(key)] = {}
            networks |= engine_networks(key)
        # Compose refuses to start if a secret's file is missing.
        secret = f"./{ENV_FILE}" if Path(ENV_FILE).is_file() else os.devnull
        secrets = {ENV_FILE: {"file": f"${{NG_ENV_FILE:-{secret}}}"}}
        content = {"services": services, "volumes": volumes, "secrets": secrets}
        return content | ({"networks": networks} if networks else {})

    def _folders(self) -> list[str]:
        """Overrides that send all output to where it can be written."""
        folders = {"output_dir": Path(RESULTS)} | outputs(self._config)
        for key, spec in self._wiring.servers.items():
            if spec.kind == "trainer_server":
                folders.setdefault(f"{key}.output_dir", Path(RESULTS, spec.valid.training_setup().subfolder))
            if key in self._wiring.engines:
                folders.setdefault(f"{key}.weights_dir", Path(WEIGHTS))
        return [f"+{name}={dumps(str(path)).decode()}".replace("${", r"\\${") for name, path in folders.items()]

    def _config_service(self) -> Json:
        servers = self._wiring.servers.values()
        # Fingerprints ask the Hub for a model's revision, and read a NexAU agent's files.
        extras = {"hub"} if any(map(_may_download_a_model, servers)) else set()
        extras |= {"nexau"} if any("nexau" in extras_of(spec.valid) for spec in servers) else set()
        written = " ".join(str(value) for _, value in leaves(self._config.tree.plain()))
        interpolated = re.findall(r"\$\{\s*oc\.env:\s*(\w+)", written)
        sockets = [f"{_brief_volume(key)}:{SOCKET_FOLDER / key}" for key in self._wiring.ports]
        return {
            "build": self._build(extras),
            "entrypoint": [*_python("config_service"), *map(literal, self._arguments)],
            **self._container,
            # Names alone, which Compose fills in as it starts.
            "environment": list(dict.fromkeys([*DOWNLOADS, "HF_TOKEN", *_KEYS, *interpolated])),
            "volumes": [*sockets, f"{MODELS}:ro", CERTIFICATES, *self._mounts.for_the_config(self._overrides)],
            "secrets": [ENV_FILE],
            "extra_hosts": ["host.docker.internal:host-gateway"],
        }

    def _server_service(self, key: str) -> Json:
        spec = self._wiring.servers.get(key)
        ports = self._wiring.ports[key]
        service = {
            "build": self._build(_extras(spec) if spec else ()),
            "entrypoint": _python("server_service"),
            **self._container,
            "depends_on": [CONFIG_SERVICE],
            # So that `up` starts a server anew once ng_compose has been given other arguments.
            "labels": {"rollmesh.arguments": hashlib.sha256(dumps(self._arguments)).hexdigest()[:16]},
            "environment": [*DOWNLOADS, "NG_MESH_TOKEN"],
            "volumes": [f"{_brief_volume(key)}:{SOCKET_FOLDER}:ro", "token:/token", CERTIFICATES],
            "extra_hosts": ["host.docker.internal:host-gateway"],
            "healthcheck": health_check(LOOPBACK, ports[0], self._config.settings.startup_timeout),
        }
        if spec is None or spec.kind == "responses_api_agents":
            service["ports"] = [f"{LOOPBACK}:{port}:{port}" for port in ports]
        if spec:
            self._add_files(service, spec)
            self._add_devices(service, spec)
            if key in self._wiring.engines:
                self._add_engines(service, key)
            if spec.kind == "trainer_server":
                self._add_training(service, spec)
            if is_sandbox(spec):
                _add_docker(service)
        return service

    def _add_files(self, service: Json, spec: ServerSpec) -> None:
        own = files_of(self._config, spec.key)
        service["volumes"] += self._mounts.for_a_service(spec.key, own, written_by(self._config, spec))
        service["volumes"] += self._shared_run_folders(spec)
        if spec.kind == "trainer_server" or _may_download_a_model(spec):
            service["volumes"].append(MODELS)
            service["environment"].append("HF_TOKEN")

    def _add_devices(self, service: Json, spec: ServerSpec) -> None:
        device = spec.valid.compute_device()
        placed = None if spec.key in self._wiring.engines else self._wiring.gpus.get(spec.key)
        wants_any = device.startswith("cuda") or (device == "auto" and self._options.gpus)
        # A placement hides all GPUs from a server that it leaves out.
        if placed or (wants_any and not self._config.placement):
            service |= with_gpus(placed)

    def _add_engines(self, service: Json, key: str) -> None:
        service["networks"] = ["default", inner_network(key)]
        service["volumes"].append(f"{_weights_volume(key)}:{WEIGHTS}")
        direct = f"{','.join(self._wiring.engines[key])},${{NO_PROXY:-}},${{no_proxy:-}}"
        names = service["environment"]
        service["environment"] = [f"{name}={direct}" if name.lower() == "no_proxy" else name for name in names]

    def _add_training(self, service: Json, spec: ServerSpec) -> None:
        training = spec.valid.training_setup()
        # A new start would overwrite again, and stopping saves a checkpoint.
        restart = "no" if training.overwrites else "on-failure:3"
        service |= {"profiles": ["train"], "restart": restart, "stop_grace_period": "10m"}
        service["volumes"].append(f"results:{RESULTS}")
        service["environment"] += _TRACKER_KEYS
        policy = policy_of(self._config, spec)
        if policy and policy.key in self._wiring.engines and training.weight_sync == "broadcast":
            service["networks"] = ["default", inner_network(policy.key)]

    def _engines(self, spec: ServerSpec) -> Json:
        volumes = [MODELS, CERTIFICATES, *self._mounts.for_a_service(spec.key, engine_files(spec))]
        if weights_dir := outputs(self._config).get(f"{spec.key}.weights_dir"):
            volumes.append(to_read(spec.key, weights_dir))
        else:
            volumes.append(f"{_weights_volume(spec.key)}:{WEIGHTS}:ro")
        shared = self._container | {"volumes": [*volumes, *self._shared_run_folders(spec)]}
        return {name: shared | service for name, service in engine_services(spec, self._wiring, self._config.settings)}

    def _shared_run_folders(self, model: ServerSpec) -> list[Json | str]:
        """With `weight_sync: folder`, a policy and its engines read the run's folder. Otherwise they have no need."""
        volumes: list[Json | str] = []
        for trainer in self._wiring.servers.values():
            training = trainer.valid.training_setup()
            if training.weight_sync == "folder" and training.policy == model.key:
                folder = outputs(self._config).get(f"{trainer.key}.output_dir")
                volumes.append(to_read(model.key, folder) if folder else f"results:{RESULTS}:ro")
        return volumes

    def _build(self, extras: Iterable[str]) -> Json:
        listed = ",".join(sorted(extras))
        target = "full" if _WITH_TORCH.intersection(extras) else "slim"
        arguments = ["BASE_IMAGE=${NG_BASE_IMAGE:-python:3.13-slim-trixie}"]
        arguments += ["EXTRAS=", f"FULL_EXTRAS={listed}"] if target == "full" else [f"EXTRAS={listed}"]
        return {"context": literal(self._context), "target": target, "args": [*arguments, *PROXIES[:3]]}


def _extras(spec: ServerSpec) -> set[str]:
    extras = set(extras_of(spec.valid)) - {"sglang"}
    if is_sandbox(spec):
        extras.add("docker")
    if spec.kind == "trainer_server":
        extras.add("hub")
    return extras


def _may_download_a_model(spec: ServerSpec) -> bool:
    return spec.valid.gives_token_ids() or not {"vla", "smolvla"}.isdisjoint(extras_of(spec.valid))


def _add_docker(service: Json) -> None:
    group = os.stat(_SOCKET).st_gid if os.path.exists(_SOCKET) else 0
    # With the host's process ids and a lasting name, a new server can tell what a dead one has left.
    service |= {"pid": "host", "hostname": "rollmesh-sandbox", "group_add": [f"${{NG_DOCKER_GROUP:-{group}}}"]}
    service["volumes"].append(f"{_SOCKET}:{_SOCKET}")


def _python(module: str) -> list[str]:
    """With `-P`, a checkout in the working folder does not stand in for the image's code."""
    return ["python3", "-P", "-m", f"ng_cli.compose.{module}", str(SOCKET_FOLDER)]


def _brief_volume(key: str) -> str:
    return f"{key.lower()}_brief"


def _weights_volume(key: str) -> str:
    return f"{key.lower()}_weights"
