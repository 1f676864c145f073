"""A NexAU agent's tools and a NexRL evaluator, as an environment. A `rollout_worker` of type nexau brings it along."""

import copy
import importlib
import inspect
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import Field

from ng_core import Environment, EnvironmentConfig, EvaluationRunResult, EvaluationTarget, Evaluator, Response, Verdict
from ng_core.config.implementations import instance_of
from ng_core.config.schema import CodeName, FileName, FurtherFiles, Operational
from ng_core.interop.nexrl import enter_workspace
from ng_core.jsontext import Json
from ng_core.protocol.errors import UsageError
from ng_core.protocol.responses import as_items
from resources_servers.hosting.tools import SchemaTool, Toolbox

if TYPE_CHECKING:
    from ng_core.interop.nexau import ToolEntry


class WorkspaceConfig(EnvironmentConfig):
    """The environment has a NexAU agent's tools and a NexRL evaluator.

    A `rollout_worker` of the type `nexau` brings it along.
    """

    nexau_agent_config_path: FileName = Field(description="The NexAU agent file whose tools are offered.")
    evaluator_module_path: CodeName = Field(description="The `Evaluator` that scores each episode, as `file.py:Class`.")
    nexau_agent_workspace: Annotated[FileName | None, Operational] = Field(
        default=None,
        description="The folder from which tools' bindings and the evaluator import. Unset, it is the agent file's.",
    )

    def extras(self) -> dict[str, str]:
        return {"nexau": "jinja2"}

    def further_files(self, fields: Json) -> FurtherFiles:
        programs = super().further_files(fields)
        if not find_spec("jinja2"):  # The launcher names the missing extra.
            return programs
        from ng_core.interop.nexau import files_of_agent

        file = Path(fields["nexau_agent_config_path"])
        own = files_of_agent(file, Path(fields.get("nexau_agent_workspace") or file.parent))
        return FurtherFiles(programs.files | own.files, own.import_folders + programs.import_folders, programs.modules)


@dataclass
class Workspace(Toolbox):
    evaluator: Evaluator


class NexauWorkspace(Environment[Any]):
    config: WorkspaceConfig
    shared: Workspace

    @classmethod
    @asynccontextmanager
    async def lifespan(cls, config: WorkspaceConfig) -> AsyncIterator[Workspace]:
        from ng_core.interop.nexau import read_agent

        file = Path(config.nexau_agent_config_path)
        workspace = config.nexau_agent_workspace or str(file.parent)
        enter_workspace(workspace)
        tools = [_tool(entry, file.parent, Path(workspace)) for entry in read_agent(file).tools]
        yield Workspace(tools, instance_of(config.evaluator_module_path, Evaluator))

    def verify(self, response: Response) -> Verdict:
        row = vars(self.task)
        truncated = response.status == "incomplete"
        output_items = [item.model_dump(exclude_unset=True) for item in response.output]
        target = EvaluationTarget(
            response.final_text, as_items(row["responses_create_params"]["input"]) + output_items, truncated
        )
        # Rollouts are scored at once, so what one sets on `self` must not reach another. A loaded model is not copied.
        result = copy.copy(self.shared.evaluator).evaluate(row, target)
        if not isinstance(result, EvaluationRunResult):
            raise TypeError(f"evaluate must return an EvaluationRunResult, not {type(result).__name__}")
        fields = {name: value for name, value in vars(result).items() if name != "reward" and value not in ("", {})}
        return Verdict(reward=0 if truncated else result.reward, **fields)


def _tool(entry: "ToolEntry", folder: Path, workspace: Path) -> SchemaTool:
    from ng_core.interop.nexau import ToolFile, read_file

    file = folder / entry.yaml_path
    described = read_file(file, ToolFile)
    if not (binding := entry.binding or described.binding):
        raise UsageError(f"the tool '{entry.name}' needs `binding: module:function`, in its entry or in {file}")
    function = _bound(binding, workspace)

    def call(environment: object, arguments: Json) -> Any:
        return function(**arguments | entry.extra_kwargs)

    try:
        signature = inspect.signature(partial(function, **entry.extra_kwargs))
        # Or the model would be blamed for every call.
        signature.bind(**dict.fromkeys(described.input_schema.get("properties", ())))
    except (ValueError, TypeError) as error:
        raise UsageError(f"the tool '{entry.name}' can't call {binding} with its input_schema: {error}") from None
    return SchemaTool(entry.name, described.description, described.input_schema, call, signature)


def _bound(binding: str, workspace: Path) -> Callable[..., Any]:
    module, _, name = binding.partition(":")
    tried = workspace.joinpath(*module.split(".")).with_suffix(".py") if module.strip(".") else workspace
    try:
        found = importlib.import_module(module)
        tried = Path(found.__file__ or module)  # A library of the same name comes first.
        function: Callable[..., Any] = getattr(found, name)
    except (Exception, SystemExit) as error:
        raise UsageError(f"binding '{binding}', looked for in {tried}: {type(error).__name__}: {error}") from None
    return function
