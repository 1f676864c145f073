"""pydantic-ai's agent."""

from pydantic_ai import Agent, NativeOutput
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
from pydantic_ai.providers.anthropic import AnthropicProvider
from pydantic_ai.providers.openai import OpenAIProvider

from tests.support.clients.weather import QUESTION, REPORT_QUESTION, Report, get_weather


def model_of(base_url, api):
    if api == "messages":
        return AnthropicModel("policy", provider=AnthropicProvider(base_url=base_url, api_key="unused"))
    model_class = OpenAIResponsesModel if api == "responses" else OpenAIChatModel
    return model_class("policy", provider=OpenAIProvider(base_url=base_url, api_key="unused"))


def tools(base_url, api, delivery):
    agent = Agent(model_of(base_url, api), tools=[get_weather])
    if delivery == "streamed":
        return agent.run_stream_sync(QUESTION).get_output()
    return agent.run_sync(QUESTION).output


def report(base_url, api):
    return Agent(model_of(base_url, api), output_type=NativeOutput(Report)).run_sync(REPORT_QUESTION).output


def tools_and_report(base_url, api):
    return Agent(model_of(base_url, api), tools=[get_weather], output_type=Report).run_sync(REPORT_QUESTION).output
