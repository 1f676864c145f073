"""Inspect's own runner, whose provider is the first part of a model's name."""

import inspect_ai
from inspect_ai.dataset import Sample
from inspect_ai.model import GenerateConfig, ResponseSchema, get_model
from inspect_ai.solver import generate, use_tools
from inspect_ai.tool import ToolDef
from inspect_ai.util import json_schema

from tests.support.clients import weather


async def get_weather(city: str) -> str:
    """Get the weather in a city.

    Args:
        city: The city's name.
    """
    return weather.get_weather(city)


def completion_of(task, base_url, provider):
    model = get_model(f"{provider}/policy", base_url=base_url, api_key="unused")
    [log] = inspect_ai.eval(task, model=model, display="none")
    assert log.status == "success", log.error
    return log.samples[0].output.completion


def tools(base_url, provider):
    task = inspect_ai.Task([Sample(weather.QUESTION)], solver=[use_tools(ToolDef(get_weather)), generate()])
    return completion_of(task, base_url, provider)


def report(base_url, provider):
    config = GenerateConfig(response_schema=ResponseSchema(name="report", json_schema=json_schema(weather.Report)))
    task = inspect_ai.Task([Sample(weather.REPORT_QUESTION)], config=config)
    return weather.Report.model_validate_json(completion_of(task, base_url, provider))
