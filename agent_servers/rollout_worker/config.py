"""NexRL's worker options, and the servers that each type of worker stands for."""

from collections.abc import Iterator, Mapping
from typing import Annotated, Literal

from pydantic import Field

from agent_servers.tool_agent import ToolAgentConfig
from ng_core.config.schema import CodeName, Count, FileName, ModelRef, Operational, Positive, Section, ServerConfig
from ng_core.config.tree import KeyPath
from ng_core.jsontext import Json

_NEXAU = ("nexau_agent_config_path", "evaluator_module_path", "nexau_agent_workspace")
_CUSTOM = ("custom_rollout_worker_module_path", "custom_rollout_worker_class_name")


class MathOptions(Section):
    judge_mode: Literal["rule", "llm_judge", "rule+llm_judge"] = "rule"


class AgentOptions(Section):
    math: MathOptions = Field(default_factory=MathOptions)


class WorkerConfig(ToolAgentConfig):
    type: Literal["simple", "agent", "nexau", "mock"]
    num_workers: Annotated[Count | None, Operational] = None
    need_llm_inference: bool = True
    temperature: Annotated[float, Field(ge=0, allow_inf_nan=False)] | None = None
    max_prompt_length: Count | None = None
    max_response_length: Count | None = None
    task_name: str | None = None
    timeout: Annotated[Positive, Operational] = 600

    agent_cls: Literal["single_turn_math"] | None = None
    agent: AgentOptions = Field(default_factory=AgentOptions)
    judge_model_server: ModelRef | None = None

    nexau_agent_config_path: FileName | None = None
    evaluator_module_path: CodeName | None = None
    nexau_agent_workspace: Annotated[FileName | None, Operational] = None
    custom_rollout_worker_module_path: FileName | None = None
    custom_rollout_worker_class_name: str | None = None

    @classmethod
    def fallbacks(cls, fields: Json, variables: Json) -> Json:
        data = variables["data"] if isinstance(variables.get("data"), dict) else {}
        lengths = {name: data[name] for name in ("max_prompt_length", "max_response_length") if name in data}
        return {
            name: value for name, value in (lengths | {"model_server": "policy_model"}).items() if name not in fields
        }

    def extras(self) -> dict[str, str]:
        return {"nexau": "jinja2 jsonschema"} if self.type == "nexau" else {}

    def conflicts(self, servers: Mapping[str, ServerConfig]) -> Iterator[tuple[KeyPath, str]]:
        return self._mistakes()

    def companions(self, fields: Json) -> dict[str, Json]:
        scripted = self.type == "mock" or not self.need_llm_inference
        blocks: dict[str, Json] = {"model_server": {"responses_api_models": {"mock_model": {}}}} if scripted else {}
        if self.resources_server is None and not any(self._mistakes()):
            name, options = self._verifier(fields)
            blocks["resources_server"] = {"resources_servers": {name: options | {"timeout": self.timeout}}}
        return blocks

    def _verifier(self, fields: Json) -> tuple[str, Json]:
        if self.type == "nexau":
            return "nexau_workspace", {name: fields[name] for name in _NEXAU if fields.get(name)}
        if self.type != "agent":
            return "exact_answer", {"require_expected": self.type != "mock"}
        mode, judge = self.agent.math.judge_mode, self.judge_model_server
        options = {"judge_model_server": judge.name} if judge and mode != "rule" else {}
        return "llm_judge" if mode == "llm_judge" else "library_judge_math", options

    def _mistakes(self) -> Iterator[tuple[KeyPath, str]]:
        needed = {"agent": ("agent_cls",), "nexau": _NEXAU[:2]}.get(self.type, ())
        yield from (((name,), f"is required for type {self.type}") for name in needed if not getattr(self, name))
        for owner, names in (("agent", ("agent_cls", "agent", "judge_model_server")), ("nexau", _NEXAU[:2])):
            if self.type != owner:
                yield from (((name,), f"is for type {owner} only") for name in names if name in self.model_fields_set)
        for name, other in (_CUSTOM, _CUSTOM[::-1]):
            if getattr(self, other) and not getattr(self, name):
                yield (name,), f"is required with {other}"
        if self.agent.math.judge_mode != "rule" and not self.judge_model_server:
            yield ("judge_model_server",), f"is required for judge_mode {self.agent.math.judge_mode}"
