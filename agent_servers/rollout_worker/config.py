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
    judge_mode: Literal["rule", "llm_judge", "rule+llm_judge"] = Field(
        default="rule",
        description="`rule` grades with `library_judge_math`, `rule+llm_judge` also asks `judge_model_server` about "
        "what that rejects, and `llm_judge` asks only that model.",
    )


class AgentOptions(Section):
    math: MathOptions = Field(default_factory=MathOptions, description="Options of `single_turn_math`.")


class WorkerConfig(ToolAgentConfig):
    """The agent runs the tool loop with NexRL's worker options.

    Its model is `policy_model` unless you name another, and without a `resources_server` it brings one along under the
    key `KEY_resources`.
    """

    type: Literal["simple", "agent", "nexau", "mock"] = Field(
        description="What scores an episode: `exact_answer` for `simple`, a maths grader for `agent`, and "
        "`nexau_workspace` for `nexau`, whose agent file also gives the default of `max_steps`. `mock` is `simple` "
        "with an echoing `mock_model`, and gives 0 to a row without an answer."
    )
    num_workers: Annotated[Count | None, Operational] = Field(
        default=None, description="Rollouts at once in each replica. Unset, `max_concurrent` holds."
    )
    need_llm_inference: bool = Field(
        default=True, description="With false, an echoing `mock_model` takes the model's place."
    )
    temperature: Annotated[float, Field(ge=0, allow_inf_nan=False)] | None = Field(
        default=None,
        description="The temperature of requests that set none. It wins over a NexAU agent's `llm_config`; unset, that "
        "or the model's own holds.",
    )
    max_prompt_length: Count | None = Field(
        default=None,
        description="The most tokens in the first prompt, for a model with token ids; a longer one is a failure, or "
        "`too_long` in training. Unset, it is that of a top-level `data` block, else there is no limit.",
    )
    max_response_length: Count | None = Field(
        default=None,
        description="The most tokens in each reply; with token ids, this plus `max_prompt_length` also bounds the "
        "whole sequence. Unset, it is that of a top-level `data` block, else there is no limit.",
    )
    task_name: str | None = Field(default=None, description="A name that is copied to each output row, if it is set.")
    timeout: Annotated[Positive, Operational] = Field(
        default=600,
        description="Seconds for one call of a tool, the evaluator or `format_task_query`. A `resources_server` that "
        "you name keeps its own.",
    )

    agent_cls: Literal["single_turn_math"] | None = Field(
        default=None, description="NexRL's agent class. The type `agent` needs it, and other types refuse it."
    )
    agent: AgentOptions = Field(
        default_factory=AgentOptions, description="Options of that class, for the type `agent` only."
    )
    judge_model_server: ModelRef | None = Field(
        default=None,
        description="The model that judges, for the type `agent` only. Any `judge_mode` but `rule` needs it.",
    )

    nexau_agent_config_path: FileName | None = Field(
        default=None,
        description="The NexAU agent file, which is looked for beside the recipe. The type `nexau` needs it, and other "
        "types refuse it.",
    )
    evaluator_module_path: CodeName | None = Field(
        default=None,
        description="Your `Evaluator`, as `file.py:Class`. The type `nexau` needs it, and other types refuse it.",
    )
    nexau_agent_workspace: Annotated[FileName | None, Operational] = Field(
        default=None,
        description="The folder from which tools' bindings and your files import. Unset, it is the agent file's.",
    )
    custom_rollout_worker_module_path: FileName | None = Field(
        default=None,
        description="The file of a worker class whose `format_task_query(row)` replaces the prompt; the row still "
        "needs a prompt column. Unset, the row's prompt is used.",
    )
    custom_rollout_worker_class_name: str | None = Field(
        default=None, description="The name of that class. Set both fields or neither."
    )

    @classmethod
    def fallbacks(cls, fields: Json, variables: Json) -> Json:
        data = variables["data"] if isinstance(variables.get("data"), dict) else {}
        lengths = {name: data[name] for name in ("max_prompt_length", "max_response_length") if name in data}
        return {
            name: value for name, value in (lengths | {"model_server": "policy_model"}).items() if name not in fields
        }

    def extras(self) -> dict[str, str]:
        return {"nexau": "jinja2"} if self.type == "nexau" else {}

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
        mode = self.agent.math.judge_mode
        judge = self.judge_model_server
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
