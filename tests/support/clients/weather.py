"""What every client talks about: one tool, a question to answer in words, and one to answer as a report."""

from pydantic import BaseModel

QUESTION = "What is the weather in Oslo?"
ANSWER = "It is freezing."
REPORT_QUESTION = "Write a weather report for Oslo."


class Report(BaseModel):
    """A weather report."""

    city: str
    degrees: int


REPORT = Report(city="Oslo", degrees=-3)


def get_weather(city: str) -> str:
    """Get the weather in a city.

    Args:
        city: The city's name.
    """
    return f"-3 degrees in {city}"


# For the clients that leave it to their user to describe a tool.
FUNCTION = {
    "name": "get_weather",
    "description": "Get the weather in a city.",
    "parameters": {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]},
}
