"""Any Gymnasium environment."""

from resources_servers.gymnasium_env.config import GymnasiumConfig
from resources_servers.simulation.batch import Pool
from resources_servers.simulation.server import SimulatorServer


class GymnasiumEnv(SimulatorServer):
    config: GymnasiumConfig

    def simulator_name(self) -> str:
        return self.config.env_id

    def make_pool(self) -> Pool:
        if size := self.config.envs_per_process:
            from resources_servers.simulation.in_processes import ProcessPool

            return ProcessPool("resources_servers.gymnasium_env.simulator:make_batch", self.config, size)
        from resources_servers.gymnasium_env.simulator import make_stock
        from resources_servers.simulation.in_server import InServerPool

        return InServerPool(make_stock(self.config))
