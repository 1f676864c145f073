"""What an agent and an environment say to run a harness, which is a command-line agent, in the task's sandbox."""

from typing import Annotated

from pydantic import Field

from ng_core.protocol.body import Body, ErrorDetail

HARNESS_OPEN_PATH = "/session/harness/open"
HARNESS_RUN_PATH = "/session/harness/run"
HARNESS_STOP_PATH = "/session/harness/stop"

VariableName = Annotated[str, Field(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")]
ShellText = Annotated[str, Field(pattern=r"^[^\x00]*$")]


class OpenedHarness(Body):
    # The seconds that the task gives an agent, if it says.
    time_limit: float | None


class HarnessOrder(Body):
    # A script for bash. It gets the instruction as its input.
    command: ShellText
    variables: dict[VariableName, ShellText]
    instruction: str
    # The rollout's URL, without `/v1`.
    model_url: str


class HarnessExit(Body):
    # None if the command was stopped, or its sandbox has ended.
    exit_code: int | None
    output: str
    # How many of its POSTs the model has answered.
    replies: int
    # Why a call of its did not get to the model or back, which the model's trace can't know.
    fault: ErrorDetail | None = None
