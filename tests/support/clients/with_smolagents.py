"""smolagents' two agents: one calls tools, and the other writes code that does."""

from smolagents import CodeAgent, OpenAIModel, ToolCallingAgent, tool

from tests.support.clients.weather import QUESTION, get_weather


def model_of(base_url):
    return OpenAIModel(model_id="policy", api_base=base_url, api_key="unused")


def tools(base_url, delivery):
    agent = ToolCallingAgent([tool(get_weather)], model_of(base_url), stream_outputs=delivery == "streamed")
    return str(agent.run(QUESTION))


def code(base_url, form):
    agent = CodeAgent([tool(get_weather)], model_of(base_url), use_structured_outputs_internally=form == "json")
    return str(agent.run(QUESTION))
