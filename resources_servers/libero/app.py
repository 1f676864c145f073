"""LIBERO: a robot arm does what it is told, from fixed starting states."""

from collections.abc import Iterator

from pydantic import ValidationError

from ng_core.jsontext import Json
from ng_core.protocol.errors import bad_request, describe_invalid
from resources_servers.libero.config import LiberoConfig, Start
from resources_servers.simulation.batch import Pool, Reset
from resources_servers.simulation.server import SimulatorServer


class Libero(SimulatorServer):
    config: LiberoConfig

    @classmethod
    def generate_tasks(cls, config: LiberoConfig, split: str) -> Iterator[Json]:
        """A training row is a task, whose seed the trainer draws. A validation row is one episode."""
        for task in config.task_numbers:
            options: Json = {"suite": config.suite, "task": task}
            row = {"task": f"{config.suite}/{task}", "reset_options": options}
            if split == "validation":
                yield from (row | {"seed": state, "num_envs": 1} for state in range(config.validation_states))
            elif config.hold_out:
                yield row | {"reset_options": options | {"first_state": config.validation_states}}
            else:
                yield row

    def simulator_name(self) -> str:
        return "LIBERO"

    def make_pool(self) -> Pool:
        from resources_servers.simulation.in_processes import ProcessPool

        # A second environment in a process would draw into the first one's pictures.
        return ProcessPool("resources_servers.libero.simulator:make_batch", self.config, envs_per_process=1)

    def checked(self, request: Reset) -> Reset:
        tasks = self.config.task_numbers
        defaults = {"suite": self.config.suite} | ({"task": tasks[0]} if len(tasks) == 1 else {})
        try:
            start = Start.model_validate(defaults | (request.options or {}))
        except ValidationError as error:
            raise bad_request(f"reset_options: {describe_invalid(error)}") from None
        return request.model_copy(update={"options": start.model_dump()})
