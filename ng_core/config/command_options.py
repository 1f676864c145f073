"""The blocks of settings that belong to one command, such as `export` and `viewer`."""

from typing import Annotated, Literal, Self

from pydantic import Field, FiniteFloat, model_validator

from ng_core.config.schema import Count, Port, Section, Whole
from ng_core.protocol.responses import ResponsesParams


class DumpNotes(Section):
    variables: list[str] = Field(
        default_factory=list, description="The variables, which nothing interpolates any longer."
    )
    masked: list[str] = Field(
        default_factory=list, description="The values that have `***` for a secret, and must be given again."
    )


class ComposeOptions(Section):
    file: Annotated[str, Field(pattern=r"^\w[\w.-]*$")] = Field(
        default="compose.yaml",
        description="The name of the file to write in the working folder. A file that `ng_compose` did not write is "
        "never replaced.",
    )
    gpus: bool | None = Field(
        default=None,
        description="Unset, all NVIDIA GPUs are reserved for each engine, each server that is placed on a GPU and each "
        "with `device: cuda`; a placement on one node chooses among them. `true` adds the servers with `device: auto`, "
        "and `false` leaves the engines out.",
    )
    user: Annotated[str, Field(pattern=r"^\d{1,9}:\d{1,9}$")] | None = Field(
        default=None,
        description="The `UID:GID` that the containers run as. Unset, it is yours, or `1000:1000` if you are root.",
    )
    workdir: Annotated[str, Field(pattern=r"^/.")] | None = Field(
        default=None,
        description="Where containers mount the working folder; unset, at its path on the host. Under another path, "
        "absolute paths into it and task folders that a collector sends are not found.",
    )
    build_context: str | None = Field(
        default=None,
        description="The folder or git URL that has Rollmesh's Dockerfile. Unset, it is where Rollmesh was installed "
        "from.",
    )
    engine_image: str | None = Field(
        default=None,
        description="The image of each engine that is launched as a service. Unset, it is SGLang's or vLLM's own.",
    )


class ViewerOptions(Section):
    port: Port | None = Field(
        default=None,
        description="The port to listen on, on loopback only; from another machine, forward it with `ssh -L`. Unset, "
        "it is 11100, or a free one if that is taken.",
    )
    open: bool = Field(default=True, description="Opens a browser, if there is a terminal and a desktop.")
    tokenizer: str | None = Field(
        default=None,
        description="A model's folder, or its name in Hugging Face's cache, to show token ids as text. Unset, the "
        "tokenizer comes from the run's `final/`, a checkpoint, or the model that the response names.",
    )


class CompareOptions(Section):
    metric: str = Field(
        default="reward", description="What to compare: `reward`, a part of it, or a numeric field of the verdict."
    )
    step: Whole | list[Whole] | None = Field(
        default=None,
        description="For training runs, the step whose validation is compared, or one for each run as in `[0,40]`. "
        "Unset, it is the last step at which both have one.",
    )
    format: Literal["table", "json"] = Field(
        default="table",
        description="`json` prints a list of objects with `group`, `tasks`, `difference` and `stderr`.",
    )


Termination = Literal["completed", "max_steps", "max_output_tokens", "context_length", "content_filter", "unknown"]

Share = Annotated[float, Field(ge=0, le=1)]


class ExportOptions(Section):
    format: Literal["sft", "preference", "tasks"] = Field(
        default="sft",
        description="`sft` writes `{messages, tools}` for each rollout. `preference` writes `{prompt, chosen, "
        "rejected, tools}` from each task's best and worst rollout, if their rewards differ. `tasks` writes the "
        "dataset's own rows, chosen by `pass_rate`.",
    )
    min_reward: FiniteFloat | None = Field(
        default=None,
        description="The least reward of an example, or of a pair's `chosen`. Unset, it is `pass_reward` for `sft`, "
        "and pairs have no such limit.",
    )
    terminations: list[Termination] | None = Field(
        default=None,
        description="The endings of the rollouts to use. Unset, they are `completed` and `unknown`; add others to "
        "export replies that a limit has cut.",
    )
    pass_rate: tuple[Share, Share] | None = Field(
        default=None,
        description="For `tasks`, the least and the most share of a task's rollouts that pass, as in `[0.1, 0.9]`. "
        "Both ends are included. Unset, every task with a scored rollout is written.",
    )
    part: str | None = Field(
        default=None,
        description="For `sft` and `tasks`, the name of the reward's part that must pass. Unset, the reward must.",
    )

    @model_validator(mode="after")
    def _fits_the_format(self) -> Self:
        if self.format != "tasks" and self.pass_rate:
            raise ValueError("pass_rate chooses tasks, so it needs export.format=tasks")
        if self.format == "preference" and self.part:
            raise ValueError("pairs are chosen by the whole reward, so part does not apply")
        if self.format == "tasks" and (self.min_reward is not None or self.terminations is not None):
            raise ValueError("min_reward and terminations don't apply to tasks; pass_reward says what passes")
        if self.pass_rate and self.pass_rate[0] > self.pass_rate[1]:
            raise ValueError("pass_rate must be the lower end and then the higher, such as [0.1, 0.9]")
        return self


class AuditOptions(Section):
    question: Annotated[str, Field(pattern=r"\S")] | None = Field(
        default=None, description="What the judge is asked about each rollout. Its answer must be yes or no."
    )
    judge: str = Field(default="judge_model", description="The key of the model server that answers.")
    sample_size: Count = Field(
        default=32,
        description="How many rollouts of each step, or of a rollouts file, are drawn by `seed`. Raise it to extend an "
        "audit.",
    )
    responses_create_params: ResponsesParams = Field(
        default_factory=ResponsesParams,
        description="Parameters of the judge's request, such as `temperature` and `max_output_tokens`, but not "
        "`input`, `stream` or `background`.",
    )
    max_rollout_chars: Count | None = Field(
        default=None,
        description="The judge sees only the start and end of a longer rollout; the limit is halved, down to 200, "
        "until its context holds the rollout. Unset, a rollout that does not fit fails.",
    )

    @model_validator(mode="after")
    def _is_plain_request(self) -> Self:
        for name in ("input", "stream", "background"):
            if getattr(self.responses_create_params, name):
                raise ValueError(f"responses_create_params.{name} can't be set: the audit writes the judge's request")
        return self
