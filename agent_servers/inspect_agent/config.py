"""The fields of `inspect_agent`."""

from typing import Annotated

from pydantic import AfterValidator, Field, FiniteFloat

from agent_servers.catalogue import CatalogueConfig
from ng_core.config.schema import Code
from ng_core.jsontext import Json


def _task_name(name: str) -> str:
    """Inspect writes `file.py@name` for our `file.py:name`."""
    name = name.replace(".py@", ".py:")
    if name.endswith(".py"):
        raise ValueError("must name the task in the file, as file.py:name")
    return Code(name) if ".py:" in name else name


class InspectConfig(CatalogueConfig):
    """A task of Inspect gives the samples, solves them with the policy and scores them.

    `other_models` takes the task's model roles, such as `grader`, and the names of models that its code asks for. Each
    rollout has a process of its own, so each replica runs 32 at once unless you set `max_concurrent`.
    """

    task: Annotated[str, AfterValidator(_task_name)] = Field(
        min_length=1, description="An installed task, such as `inspect_evals/gsm8k`, or `file.py:name`."
    )
    task_args: Json = Field(default_factory=dict, description="The task's own arguments, as Inspect's `-T` gives them.")
    scorer: str | None = Field(
        default=None, description="The scorer that gives the reward. It must be set if the task has several."
    )
    score_key: str | None = Field(
        default=None, description="The part of the score that is the reward. It must be set if the score has several."
    )
    score_values: dict[str, FiniteFloat] = Field(
        default_factory=dict,
        description="The reward for each score that is a word. Inspect's own are known: C, P, I, N, yes, no, true and "
        "false.",
    )

    @classmethod
    def fallbacks(cls, fields: Json, variables: Json) -> Json:
        return {} if "max_concurrent" in fields else {"max_concurrent": 32}

    def extras(self) -> dict[str, str]:
        return {"inspect": "inspect_ai openai"}

    @classmethod
    def choices(cls) -> dict[str, list[str]]:
        from inspect_ai._util.entrypoints import ensure_entry_points
        from inspect_ai._util.registry import registry_find, registry_info

        ensure_entry_points()
        return {"task": sorted(registry_info(task).name for task in registry_find(lambda info: info.type == "task"))}
