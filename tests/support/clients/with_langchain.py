"""LangChain's chat models and its agent."""

from langchain.agents import create_agent
from langchain_anthropic import ChatAnthropic
from langchain_openai import ChatOpenAI

from tests.support.clients.weather import QUESTION, REPORT_QUESTION, Report, get_weather


def model_of(base_url, api):
    if api == "messages":
        return ChatAnthropic(model="policy", base_url=base_url, api_key="unused")
    options = {
        "chat": {},
        "responses": {"use_responses_api": True},
        "responses_by_id": {"use_previous_response_id": True},
    }
    return ChatOpenAI(model="policy", base_url=base_url, api_key="unused", **options[api])


def tools(base_url, api, delivery):
    agent = create_agent(model_of(base_url, api), tools=[get_weather])
    state = {"messages": [{"role": "user", "content": QUESTION}]}
    if delivery == "streamed":
        chunks = agent.stream(state, stream_mode="messages")
        return "".join(chunk.text for chunk, origin in chunks if origin["langgraph_node"] == "model")
    return str(agent.invoke(state)["messages"][-1].text)


def report(base_url, api):
    return model_of(base_url, api).with_structured_output(Report).invoke(REPORT_QUESTION)


def tools_and_report(base_url, api):
    agent = create_agent(model_of(base_url, api), tools=[get_weather], response_format=Report)
    return agent.invoke({"messages": [{"role": "user", "content": REPORT_QUESTION}]})["structured_response"]
