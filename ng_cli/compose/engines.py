"""The services of the engines that a model server would launch, and their networks. An engine checks no token."""

from collections.abc import Iterator
from typing import Any

from models_servers.tokens.engine_process import device_slices
from models_servers.vllm_model.setups import EXTENSION
from ng_cli.compose.container import DOWNLOADS, SHARED_MEMORY, health_check, with_gpus
from ng_cli.compose.mounts import literal
from ng_cli.compose.wiring import ENGINE_IMAGES, ENGINE_PORT, Wiring
from ng_core.config.implementations import load_class
from ng_core.config.servers import ServerSpec
from ng_core.config.settings import LOOPBACK, Settings
from ng_core.jsontext import Json

# An engine calls itself as it starts.
_DIRECT = ("NO_PROXY", "no_proxy")
_VISIBLE = "CUDA_VISIBLE_DEVICES"


def inner_network(key: str) -> str:
    """The one on which a model server's engines listen."""
    return f"{key.lower()}_engines"


def engine_networks(key: str) -> Json:
    # Without an address on the bridge, the host and its users have no route to the engines.
    inner = {"internal": True, "driver_opts": {"com.docker.network.bridge.inhibit_ipv4": "true"}}
    return {inner_network(key): inner, _way_out(key): {}}


def engine_services(spec: ServerSpec, wiring: Wiring, settings: Settings) -> Iterator[tuple[str, Json]]:
    assert spec.source
    config: Any = spec.valid
    implementation: Any = load_class(spec.source)
    command, variables = implementation.engine_type.command(config, ENGINE_PORT)
    if EXTENSION in command:
        # The image lacks our module, and no memory is shared for it to read. Its flag comes just before it.
        at = command.index(EXTENSION)
        del command[at - 1 : at + 1]
    variables |= {"HOME": "/tmp", "USER": "rollmesh", "HF_HOME": "/models"} | config.engine_env
    visible = variables.pop(_VISIBLE, wiring.gpus.get(spec.key))
    slices = device_slices(visible, config.engines, config.tp_size)
    passed_on = [name for name in (*DOWNLOADS, "HF_TOKEN") if name not in (*variables, *_DIRECT)]
    for name, chosen in zip(wiring.engines[spec.key], slices, strict=True):
        devices = chosen.get(_VISIBLE, visible)
        reserves = settings.compose.gpus is not False and devices != ""
        # This name exists only on the inner network, so the engine does not listen on its way out.
        host = f"{name}-inner".replace("_", "-")
        arguments = list(command)
        arguments[arguments.index(LOOPBACK)] = host
        own = [f"{direct}={host},{LOOPBACK},localhost,${{{direct}:-}}" for direct in _DIRECT if direct not in variables]
        own += [literal(f"{variable}={value}") for variable, value in variables.items()]
        if devices is not None and not reserves:
            own.append(literal(f"{_VISIBLE}={devices}"))
        service = {
            "image": literal(settings.compose.engine_image or ENGINE_IMAGES[spec.source.name]),
            "entrypoint": ["python3", *map(literal, arguments)],
            "environment": [*passed_on, *own],
            "networks": {inner_network(spec.key): {"aliases": [host]}, _way_out(spec.key): {}},
            "shm_size": SHARED_MEMORY,
            "healthcheck": health_check(host, ENGINE_PORT, settings.startup_timeout),
        }
        if reserves:
            service |= with_gpus(devices and literal(devices))
        yield name, service


def _way_out(key: str) -> str:
    """The network by which the engines download weights and kernels. Nothing else is on it."""
    return f"{key.lower()}_downloads"
