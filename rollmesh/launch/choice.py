"""Choose the launcher that a config asks for. Ray is imported only if it is chosen."""

from importlib.util import find_spec

from ng_core.config.load import MeshConfig
from ng_core.protocol.errors import UsageError, missing_extra
from rollmesh.launch.local import Launcher


def launcher_for(config: MeshConfig) -> type[Launcher]:
    if config.settings.launcher == "local":
        return Launcher
    if not find_spec("ray"):
        raise UsageError(missing_extra("ray", "+launcher=ray"))
    from rollmesh.launch.ray_address import choose_cluster

    choose_cluster(config.settings.cluster.ray_address)
    from rollmesh.launch.on_ray import RayLauncher

    return RayLauncher
