"""The fields of `command_agent`."""

from pydantic import ConfigDict, Field

from agent_servers.delegating import DelegatingConfig
from ng_core.config.schema import Positive, ResourcesRef
from ng_core.protocol.harness import ShellText, VariableName


class CommandAgentConfig(DelegatingConfig):
    """A command-line agent plays the episode inside the task's sandbox, and the task's tests score what it leaves."""

    model_config = ConfigDict(coerce_numbers_to_str=True)

    resources_server: ResourcesRef = Field(
        description="The `terminal_bench` that makes the sandbox and runs the tests."
    )
    command: ShellText = Field(
        min_length=1,
        description="The bash script that starts the agent, in the task's working folder. It gets the task's "
        "instruction as its input, and the model's address as `OPENAI_BASE_URL` and `ANTHROPIC_BASE_URL`.",
    )
    env: dict[VariableName, ShellText] = Field(
        default_factory=dict, description="Further variables for the command. The model can read them."
    )
    timeout: Positive = Field(
        default=600,
        description="Seconds for the command if its task sets no limit for an agent, without the model's pauses for "
        "weights. Then it is stopped, and the tests score what it has left.",
    )
    timeout_multiplier: Positive = Field(
        default=1, description="The factor by which a task's own limit for an agent is stretched."
    )
