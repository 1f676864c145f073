"""Write docs/reference.md from the config classes. Run it as: python -m docs.make_reference

A class's docstring introduces its table, and a field's description is its row's meaning.
"""

import inspect
import json
import re
import sys
import types
import typing
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import typer
from pydantic import BaseModel, SecretStr
from pydantic.fields import FieldInfo
from pydantic_core import to_jsonable_python

from agent_servers.server import AgentConfig
from agent_servers.tool_agent import ToolAgentConfig
from models_servers.hosted.endpoint import EndpointConfig
from models_servers.server import ModelConfig
from models_servers.tokens.config import TokenConfig
from models_servers.tokens.served_config import ServedConfig
from ng_cli import commands
from ng_core.config import settings
from ng_core.config.implementations import ServerCode, built_ins, load_class
from ng_core.config.kinds import FOLDERS
from ng_core.config.schema import Implementation, OpaqueConfig, Section, ServerConfig, ServerRef
from ng_core.datasets.options import DatasetOptions
from ng_core.environment import EnvironmentConfig
from resources_servers.grading.judging import JudgeConfig
from resources_servers.hosting.sandbox_client import SandboxedConfig

PAGE = Path(__file__).with_name("reference.md")
Model = type[BaseModel]

# The headings of the classes that several commands or servers share. Other pages link to them, so keep their words.
SHARED_SETTINGS: dict[Model, str] = {
    settings.LoadSettings: "Reading the config",
    settings.HeadAccess: "Finding the mesh",
    settings.LaunchSettings: "Launching servers",
    DatasetOptions: "Reading a dataset",
    settings.RunSettings: "Running rollouts",
    settings.PassSettings: "Passing",
    settings.SliceSettings: "Slicing",
}
SHARED_FIELDS: dict[Model, str] = {
    ServerConfig: "Every server",
    OpaqueConfig: "Servers that run elsewhere",
    ModelConfig: "Every language model",
    EndpointConfig: "Models over HTTP",
    TokenConfig: "Models with token ids",
    ServedConfig: "SGLang and vLLM",
    EnvironmentConfig: "Every environment",
    JudgeConfig: "Environments with a judge",
    SandboxedConfig: "Environments with a sandbox",
    AgentConfig: "Agents with a language model",
}
COMMAND_SETTINGS: dict[str, Model] = {
    "ng_run": settings.ReloadSettings,
    "ng_serve": settings.ServeSettings,
    "ng_collect_rollouts": settings.CollectSettings,
    "ng_train": settings.TrainSettings,
    "ng_sweep": settings.SweepSettings,
    "ng_view": settings.ViewSettings,
    "ng_dump_config": settings.DumpSettings,
    "ng_compose": settings.ComposeSettings,
    "ng_compare": settings.CompareSettings,
    "ng_export": settings.ExportSettings,
    "ng_audit": settings.AuditSettings,
}

_TYPES = {str: "text", int: "integer", float: "number", bool: "boolean", Path: "path", SecretStr: "secret", Any: "any"}
_BOUNDS = {"ge": "≥", "gt": ">", "le": "≤", "lt": "<"}
_MEMBER_SUFFIXES = {list: "[]", dict: ".NAME"}
_LONGEST_DEFAULT = 50
_INTRODUCTION = """\
# Reference

This page has every setting and field, with its type, default and meaning. A setting is a top-level key, as in
`+limit=16`, and a field belongs to a server, as in `+math_agent.max_steps=4`. [Config](config.md) says how to set them.
A blank default means that the field is unset. `python -m docs.make_reference` writes the page from the code."""


def type_text(annotation: Any, metadata: list[Any]) -> str:
    origin = typing.get_origin(annotation)
    arguments = typing.get_args(annotation)
    if origin is typing.Annotated:
        return type_text(arguments[0], [*metadata, *arguments[1:]])
    if origin in (typing.Union, types.UnionType):
        return " or ".join(type_text(member, metadata) for member in arguments if member is not type(None))
    if origin is typing.Literal:
        return ", ".join(f"`{value if isinstance(value, str) else json.dumps(value)}`" for value in arguments)
    if origin in (list, tuple, set, frozenset):
        return f"list of {type_text(arguments[0], [])}"
    if origin is dict:
        return "mapping" if arguments[1] is Any else f"mapping to {type_text(arguments[1], [])}"
    if _is_subclass(annotation, ServerRef):
        return f"key in `{annotation.kind}`"
    if _is_subclass(annotation, BaseModel):
        return "mapping"
    return f"{_TYPES.get(annotation, 'text')} {_bounds_text(metadata)}".strip()


def _is_subclass(annotation: Any, base: type) -> bool:
    return isinstance(annotation, type) and issubclass(annotation, base)


def _bounds_text(metadata: list[Any]) -> str:
    limits = []
    for item in metadata:
        limits += item.metadata if isinstance(item, FieldInfo) else [item]
    bounds = {sign: getattr(limit, name) for name, sign in _BOUNDS.items() for limit in limits if hasattr(limit, name)}
    return ", ".join(f"{sign} {bound}" for sign, bound in bounds.items())


def default_text(field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    value = field.get_default(call_default_factory=True, validated_data={})
    if isinstance(value, BaseModel):
        value = value.model_dump(exclude_unset=True) or None
    if value is None:
        return ""
    # A computed number may be this machine's own, such as its count of CPUs.
    if field.default_factory and isinstance(value, int | float):
        return "computed"
    if isinstance(value, Path) and value.is_absolute():
        return "built in"
    text = json.dumps(to_jsonable_python(value), ensure_ascii=False)
    return f"`{text}`" if len(text) <= _LONGEST_DEFAULT else "built in"


def blocks_in(annotation: Any, suffix: str = "") -> Iterator[tuple[str, Model]]:
    """Yield each block of config that a field holds, with what follows the field's name in its path."""
    if _is_subclass(annotation, Section) and not _is_subclass(annotation, ServerRef):
        yield suffix, annotation
    suffix += _MEMBER_SUFFIXES.get(typing.get_origin(annotation), "")
    for argument in typing.get_args(annotation):
        yield from blocks_in(argument, suffix)


def fields_by_class(model: Model) -> dict[Model, list[str]]:
    """Group a model's fields by the class that has declared them last, the model's own first."""
    remaining = set(model.model_fields)
    groups = {}
    for base in model.__mro__:
        if names := [name for name in inspect.get_annotations(base) if name in remaining]:
            groups[base] = names
            remaining -= set(names)
    return groups


def implementations() -> dict[str, dict[str, type[Implementation]]]:
    """Return the built-in implementations by kind and name."""
    return {kind: {name: load_class(ServerCode(kind, name)) for name in built_ins(kind)} for kind in FOLDERS}


def command_helps() -> dict[str, str]:
    """Return each command's help, which has its summary and lists its settings."""
    apps = {name: app for name, app in vars(commands).items() if isinstance(app, typer.Typer)}
    return {name: typer.main.get_command(app).help or "" for name, app in apps.items()}


def anchor(heading: str) -> str:
    return "#" + re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")


def link(heading: str) -> str:
    return f"[{heading}]({anchor(heading)})"


def _quoted(names: list[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def _prose(docstring: str | None) -> str:
    return " ".join((docstring or "").split())


def _part_title(part: Model) -> str:
    """Turn a name such as `WeightSyncConfig` into "weight sync"."""
    name = re.sub(r"(Config|Fields|Options|Settings)$", "", part.__name__)
    return re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()


class Reference:
    """The page. Each class's fields are printed under one heading, and linked to from everywhere else."""

    def __init__(self, topics: dict[str, str]) -> None:
        self._topics = topics
        self._headings: dict[Model, str] = SHARED_SETTINGS | SHARED_FIELDS | {ToolAgentConfig: "`simple_agent`"}
        self._headings |= {model: f"`{command}`" for command, model in COMMAND_SETTINGS.items()}
        # For each nested block that has been printed: the heading above it, and its path there.
        self._blocks: dict[Model, tuple[str, str]] = {}

    def paragraphs(self) -> Iterator[str]:
        helps = command_helps()
        kinds = implementations()
        contents = {"Settings": [*SHARED_SETTINGS.values()], "Commands": [f"`{name}`" for name in helps]}
        contents["Common fields"] = [*SHARED_FIELDS.values()]
        contents |= {f"`{kind}`": [f"`{name}`" for name in classes] for kind, classes in kinds.items()}
        yield _INTRODUCTION
        yield "\n".join(f"- {link(title)}: {', '.join(map(link, entries))}" for title, entries in contents.items())

        yield "## Settings"
        yield f"Several commands share these settings. Those of a single command are under {link('Commands')}."
        for model, heading in SHARED_SETTINGS.items():
            yield from self._shared(heading, model)
        yield "## Commands"
        for name, text in helps.items():
            yield from self._command(name, text)
        yield "## Common fields"
        for model, heading in SHARED_FIELDS.items():
            yield from self._shared(heading, model)
        for kind, classes in kinds.items():
            yield f"## `{kind}`"
            for name, implementation in classes.items():
                yield from self._implementation(name, implementation)

    def _shared(self, heading: str, model: Model) -> Iterator[str]:
        yield f"### {heading}"
        yield _prose(model.__doc__)
        yield self._see_also(heading)
        yield self._table(heading, model, fields_by_class(model)[model])

    def _command(self, name: str, help_text: str) -> Iterator[str]:
        heading = f"`{name}`"
        yield f"### {heading}"
        yield _prose(help_text.partition("\n\n")[0])
        yield self._see_also(heading)
        own = COMMAND_SETTINGS.get(name)
        if own:
            yield _prose(own.__doc__)
            yield self._table(heading, own, fields_by_class(own)[own])
        listed = re.findall(r"^ +\+(\w+) ", help_text, re.MULTILINE)
        shared = {}
        for model, names in fields_by_class(settings.Settings).items():
            if model is not own and (taken := [setting for setting in names if setting in listed]):
                shared[model] = taken
        yield self._also_takes(shared)

    def _implementation(self, name: str, implementation: type[Implementation]) -> Iterator[str]:
        heading = f"`{name}`"
        model = implementation.config_type()
        groups = fields_by_class(model)
        shared = {base: names for base, names in groups.items() if self._headings.get(base, heading) != heading}
        own = {base: names for base, names in groups.items() if base not in shared}
        # A base class gets a heading of its own, unless it has only one field to put under it.
        parts = {base: f"{heading}: {_part_title(base)}" for base in own if base is not model and len(own[base]) > 1}
        self._headings |= parts
        docstring = None if model in shared else model.__doc__

        yield f"### {heading}"
        yield _prose(docstring or sys.modules[implementation.__module__].__doc__)
        yield self._see_also(heading)
        yield self._table(heading, model, [field for base in own if base not in parts for field in own[base]])
        if model.aliases:
            spellings = ", ".join(f"`{alias}` for `{meant}`" for alias, meant in model.aliases.items())
            yield f"Other spellings: {spellings}."
        yield self._also_takes({part: own[part] for part in parts} | shared)
        for part, part_heading in parts.items():
            yield f"#### {part_heading}"
            yield _prose(part.__doc__)
            yield self._table(part_heading, model, own[part])

    def _see_also(self, heading: str) -> str:
        """Link to the pages that have a heading about this one's subject, or that link here."""
        links = []
        for page, text in self._topics.items():
            titles = re.findall(r"^#+ (.*)", re.sub(r"(?s)```.*?```", "", text), re.MULTILINE)
            about = [title for title in titles if heading.startswith("`") and heading in title]
            if about:
                links.append(f"[{titles[0]}]({page}{anchor(about[0])})")
            elif f"({PAGE.name}{anchor(heading)})" in text:
                links.append(f"[{titles[0]}]({page})")
        return f"See {', '.join(links)}." if links else ""

    def _also_takes(self, groups: dict[Model, list[str]]) -> str:
        lines = []
        for model, names in groups.items():
            listed = "" if model is ServerConfig else f": {_quoted(names)}"
            lines.append(f"- {link(self._headings[model])}{listed}")
        return "\n".join(["It also takes:", "", *lines]) if lines else ""

    def _table(self, heading: str, model: Model, names: list[str]) -> str:
        rows = [row for name in names for row in self._rows(heading, name, model.model_fields[name])]
        return "\n".join(["| Key | Type | Default | Meaning |", "|---|---|---|---|", *rows]) if rows else ""

    def _rows(self, heading: str, path: str, field: FieldInfo) -> list[str]:
        """Return the field's row, and then the rows of the blocks that it holds."""
        sentences = [field.description or ""]
        inner_rows = []
        for suffix, block in blocks_in(field.annotation):
            if block in self._blocks:
                first_heading, first_path = self._blocks[block]
                where = "" if first_heading == heading else f" under {link(first_heading)}"
                sentences.append(f"Its keys are as for `{first_path}`{where}.")
                continue
            self._blocks[block] = (heading, path + suffix)
            for base, names in fields_by_class(block).items():
                if base in self._headings:
                    sentences.append(f"It also takes {_quoted(names)} from {link(self._headings[base])}.")
                    continue
                for name in names:
                    inner_rows += self._rows(heading, f"{path}{suffix}.{name}", block.model_fields[name])
        cells = [f"`{path}`", type_text(field.annotation, field.metadata), default_text(field), " ".join(sentences)]
        row = " | ".join(cell.replace("|", "\\|") for cell in cells)
        return [f"| {row} |", *inner_rows]


def render() -> str:
    topics = {path.name: path.read_text(encoding="utf-8") for path in sorted(PAGE.parent.glob("*.md")) if path != PAGE}
    return "\n\n".join(filter(None, Reference(topics).paragraphs())) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
