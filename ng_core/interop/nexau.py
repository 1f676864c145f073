"""Reads a NexAU agent file and its tool files. A key that we would not honour is refused by name."""

import contextlib
import datetime
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import jinja2.sandbox
from pydantic import AliasChoices, Field, ValidationError

from ng_core.config.model_errors import explain
from ng_core.config.schema import Count, FurtherFiles, Section
from ng_core.config.settings import LoadSettings
from ng_core.config.tree import Origin, Problem, Unreadable, display
from ng_core.config.user_modules import find_module
from ng_core.config.yaml_reader import read_yaml
from ng_core.jsontext import Json
from ng_core.protocol.errors import UsageError

Model = TypeVar("Model", bound=Section)


class LlmConfig(Section):
    temperature: Annotated[float, Field(ge=0)] | None = None
    top_p: Annotated[float, Field(gt=0, le=1)] | None = None
    max_tokens: Count | None = None
    # These choose a model and how it is called, and the policy is always the model.
    model: Any = None
    base_url: Any = None
    api_key: Any = None
    api_type: Any = None
    logprobs: Any = None

    def sampling(self) -> Json:
        return {"temperature": self.temperature, "top_p": self.top_p, "max_output_tokens": self.max_tokens}


class ToolEntry(Section):
    name: str
    yaml_path: str = Field(validation_alias=AliasChoices("yaml_path", "config_path"))
    binding: str | None = None
    extra_kwargs: Json = Field(default_factory=dict)


class ToolFile(Section):
    type: Literal["tool"] = "tool"
    name: str | None = None
    description: str = ""
    input_schema: Json = Field(default={"type": "object", "properties": {}})
    binding: str | None = None


class AgentFile(Section):
    type: Literal["agent"] = "agent"
    name: str = ""
    description: str = ""
    system_prompt: str = ""
    system_prompt_type: Literal["string", "file", "jinja"] = "string"
    max_iterations: Count = 100
    tool_call_mode: Literal["openai"] = "openai"
    llm_config: LlmConfig = Field(default_factory=LlmConfig)
    tools: list[ToolEntry] = Field(default_factory=list)


def read_agent(file: Path) -> AgentFile:
    """With its system prompt filled in."""
    agent = read_file(file, AgentFile)
    if not agent.model_fields_set:
        raise UsageError(f"{display(file)} is empty")
    text = agent.system_prompt
    if agent.system_prompt_type != "string":
        try:
            text = _contents(file.parent / text).decode("utf-8-sig")
        except UnicodeDecodeError:
            raise UsageError(f"{display(file.parent / text)} is not UTF-8 text; save it as that") from None
    try:
        template = jinja2.sandbox.SandboxedEnvironment(undefined=jinja2.StrictUndefined).from_string(text)
        prompt = template.render(date=datetime.date.today().isoformat(), agent_name=agent.name)
    except Exception as error:
        raise UsageError(f"{display(file)}: system_prompt: {error}; it can use date and agent_name") from None
    return agent.model_copy(update={"system_prompt": prompt})


def files_of_agent(file: Path, workspace: Path) -> FurtherFiles:
    """Its prompt, its tools' files, and the modules in the workspace that they are bound to."""
    files: dict[str, Path] = {}
    with contextlib.suppress(UsageError):  # The server says what is wrong.
        agent = read_file(file, AgentFile)
        if agent.system_prompt_type != "string":
            files["system_prompt"] = file.parent / agent.system_prompt
        for entry in agent.tools:
            described = files[f"tool {entry.name}"] = file.parent / entry.yaml_path
            module = (entry.binding or read_file(described, ToolFile).binding or "").partition(":")[0]
            if found := find_module(module, [workspace]):
                files[f"imported module {module}"] = found
    return FurtherFiles(files, [workspace])


def read_file(file: Path, model: type[Model]) -> Model:
    limits = LoadSettings()
    try:
        tree = read_yaml(_contents(file), Origin(file=file), limits.max_config_bytes, limits.max_nesting)
        return model.model_validate(tree.plain())
    except Unreadable as error:
        raise UsageError(str(error.problem)) from None
    except ValidationError as error:
        found = ((path, text.replace("unknown field", "is not supported")) for path, text in explain(error, model))
        raise UsageError("\n".join(str(Problem(tree.origin_at(path), path, text)) for path, text in found)) from None


def _contents(file: Path) -> bytes:
    try:
        return file.read_bytes()
    except OSError as error:
        raise UsageError(f"can't read {file}: {error.strerror}") from None
