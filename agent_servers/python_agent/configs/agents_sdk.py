"""An agent on OpenAI's agents SDK. It imports nothing of Rollmesh, and can be evaluated and trained as it is."""

from typing import Any

from agents import (
    Agent,
    MaxTurnsExceeded,
    ModelBehaviorError,
    OpenAIChatCompletionsModel,
    RunConfig,
    Runner,
    function_tool,
)
from openai import AsyncOpenAI


def multiply(a: float, b: float) -> float:
    """Multiply two numbers."""
    return a * b


async def solve(task: dict[str, Any], base_url: str) -> str:
    async with AsyncOpenAI(base_url=base_url, api_key="unused") as client:
        model = OpenAIChatCompletionsModel("policy", client)
        agent = Agent("solver", instructions="Solve the problem.", model=model, tools=[function_tool(multiply)])
        prompt = task["responses_create_params"]["input"]
        try:
            result = await Runner.run(agent, prompt, max_turns=6, run_config=RunConfig(tracing_disabled=True))
        except (MaxTurnsExceeded, ModelBehaviorError):
            return ""  # The model's own mistakes are scored. An exception would be a failure, without a reward.
    return str(result.final_output)
