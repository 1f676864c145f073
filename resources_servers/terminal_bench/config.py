"""The fields of `terminal_bench`."""

from pathlib import Path
from typing import Annotated

from pydantic import Field

from ng_core.config.schema import Count, FurtherFiles, Operational, Positive
from ng_core.datasets.task_folders import is_task
from ng_core.jsontext import Json
from resources_servers.hosting.sandbox_client import SandboxedConfig


class TerminalConfig(SandboxedConfig):
    tasks_base_path: Annotated[Path | None, Operational] = None
    command_timeout_sec: Positive = 30
    test_timeout_sec: Positive | None = None
    max_output_bytes: Annotated[Count, Field(ge=2, le=2**25)] = 10_000
    network_build: Annotated[bool, Operational] = False
    network_agent: bool = False
    network_tests: Annotated[bool, Operational] = False
    test_command: str | None = None
    keep_services: bool | None = None
    turn_discount: Annotated[float, Field(ge=0, le=1)] = 0.9
    oracle: bool = False

    def further_files(self, fields: Json) -> FurtherFiles:
        base = fields.get("tasks_base_path")
        tasks = {f"task {task.name}": task for task in Path(base).glob("*") if is_task(task)} if base else {}
        return FurtherFiles(super().further_files(fields).files | tasks)
