"""Which domain of tau2-bench to run, and which models play its user and its judge."""

from importlib.util import find_spec
from pathlib import Path
from typing import Literal, get_args

from pydantic import Field, field_validator

from ng_core import EnvironmentConfig, ModelRef
from ng_core.config.schema import Count
from ng_core.protocol.responses import ResponsesParams

# banking_knowledge is left out: it retrieves with hosted embeddings, or with a shell.
Domain = Literal["airline", "retail", "telecom", "telecom-workflow", "mock"]


def is_tau2_bench_installed() -> bool:
    """An unrelated package has the same name."""
    spec = find_spec("tau2")
    folders = (spec and spec.submodule_search_locations) or ()
    return any(Path(folder, "orchestrator/orchestrator.py").is_file() for folder in folders)


class Tau2Config(EnvironmentConfig):
    """A domain of tau2-bench, in which the model serves a simulated customer."""

    tau2_domain: Domain = Field(description="The domain, with its policy, tools and tasks.")
    user_model_server: ModelRef = Field(description="The model that plays the user.")
    judge_model_server: ModelRef | None = Field(
        default=None, description="The model that judges a task's assertions in words. Unset, it is the user's model."
    )
    user_responses_create_params: ResponsesParams = Field(
        default_factory=lambda: ResponsesParams(temperature=0),
        description="Parameters of the user's requests. Unset, the temperature is 0, as in tau2.",
    )
    judge_responses_create_params: ResponsesParams = Field(
        default_factory=lambda: ResponsesParams(temperature=0),
        description="Parameters of the judge's requests. Unset, the temperature is 0, as in tau2.",
    )
    train_split: str = Field(
        default="train",
        description="tau2's split for training. Tasks that are also in `validation_split` are left out.",
    )
    validation_split: str = Field(
        default="test", description="tau2's split for validation. Its leaderboard uses `base`, which is train and test."
    )
    max_messages: Count = Field(
        default=200, description="tau2's `max_steps`: a conversation with this many messages and tool steps gets 0."
    )
    max_errors: Count = Field(default=10, description="A conversation with this many failed tool calls gets 0.")

    @field_validator("user_responses_create_params", "judge_responses_create_params")
    @classmethod
    def _plain_request(cls, params: ResponsesParams) -> ResponsesParams:
        for name in ("input", "tools", "stream", "background"):
            if getattr(params, name):
                raise ValueError(f"'{name}' can't be set: tau2 writes the request and awaits its reply")
        return params

    @classmethod
    def choices(cls) -> dict[str, list[str]]:
        return {"tau2_domain": list(get_args(Domain)) if is_tau2_bench_installed() else []}
