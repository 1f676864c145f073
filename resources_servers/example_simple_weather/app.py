"""The smallest environment: one tool, and a reward for using it."""

from pydantic import BaseModel

from ng_core import Environment, Response, Verdict, tool


class Task(BaseModel):
    pass


class Weather(Environment[Task]):
    stateless = True

    @tool
    async def get_weather(self, city: str) -> dict[str, str]:
        """Get the current weather in a city."""
        return {"city": city, "weather_description": f"The weather in {city} is cold."}

    async def verify(self, response: Response) -> Verdict:
        return Verdict(reward=float(any(call.name == "get_weather" for call in response.tool_calls)))
