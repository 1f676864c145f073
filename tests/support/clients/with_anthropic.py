"""Anthropic's SDK."""

import anthropic

from tests.support.clients.weather import QUESTION, REPORT_QUESTION, Report, get_weather


def client_of(base_url):
    return anthropic.Anthropic(base_url=base_url, api_key="unused")


def tools(base_url, delivery):
    runner = client_of(base_url).beta.messages.tool_runner(
        model="policy",
        max_tokens=1024,
        tools=[anthropic.beta_tool(get_weather)],
        messages=[{"role": "user", "content": QUESTION}],
        stream=delivery == "streamed",
    )
    return runner.until_done().content[0].text


def report(base_url):
    messages = [{"role": "user", "content": REPORT_QUESTION}]
    message = client_of(base_url).messages.parse(
        model="policy", max_tokens=1024, messages=messages, output_format=Report
    )
    return message.parsed_output
