"""A café. Another model plays a customer who tells only what is asked, and the policy must place the right order."""

import json
import random
from collections.abc import Iterator
from itertools import product
from typing import Literal, get_args

from pydantic import BaseModel, Field

from ng_core import Environment, EnvironmentConfig, ModelRef, Response, Verdict, tool

Drink = Literal["latte", "cappuccino", "mocha", "chai", "matcha", "cocoa"]
Size = Literal["small", "medium", "large"]
Milk = Literal["whole", "skimmed", "oat", "soy", "almond"]

_HELD_OUT = 20
_BARISTA = "You take orders in a café. Ask the customer for whatever you need to know, and then call place_order."
_GREETING = "Hello, I'd like something to drink."
_PLACED = "The order is placed."
_CUSTOMER = (
    "You are a customer in a café, and have said: {greeting} You want a {size} {drink} with {milk} milk. "
    "Answer the barista in one short sentence, and tell only what you are asked for."
)


class SimulatedUserConfig(EnvironmentConfig):
    user_model_server: ModelRef = Field(description="The model that plays the customer.")
    seed: int = Field(default=0, description="Chooses the held-out orders.")


class Order(BaseModel):
    drink: Drink
    size: Size
    milk: Milk


class Cafe(Environment[Order]):
    config: SimulatedUserConfig
    stateless = True

    @classmethod
    def generate_tasks(cls, config: SimulatedUserConfig, split: str) -> Iterator[Order]:
        menu = list(product(get_args(Drink), get_args(Size), get_args(Milk)))
        random.Random(config.seed).shuffle(menu)
        for drink, size, milk in menu[:_HELD_OUT] if split == "validation" else menu[_HELD_OUT:]:
            yield Order(drink=drink, size=size, milk=milk)

    async def opening_turn(self) -> list[dict[str, str]]:
        return [{"role": "system", "content": _BARISTA}, {"role": "user", "content": _GREETING}]

    async def user_turn(self, response: Response) -> str:
        # The customer sees the talk from the other side, without the barista's instructions, thoughts or calls.
        swapped = {"assistant": "user", "user": "assistant"}
        messages = [item for item in response.output if item.role in swapped]
        after_greeting = [{"role": swapped[item.role or ""], "content": item.text} for item in messages[1:]]
        instructions = _CUSTOMER.format(greeting=_GREETING, **self.task.model_dump())
        request = {"instructions": instructions, "input": after_greeting}
        reply = await self.ask_model(self.config.user_model_server, request)
        if reply.is_cut or not reply.final_text.strip():
            # The policy would be blamed for what the customer has not said.
            raise RuntimeError("the customer's reply is empty or cut; raise its token limit")
        return reply.final_text

    @tool
    async def place_order(self, drink: Drink, size: Size, milk: Milk) -> str:
        """Place the customer's order. This ends the conversation."""
        self.end_episode()
        return _PLACED

    async def verify(self, response: Response) -> Verdict:
        placed = next(_orders_in(response), None)
        return Verdict(reward=float(placed == self.task), placed=placed)


def _orders_in(response: Response) -> Iterator[Order]:
    """Those that the tool has taken. Read from the response, they let a saved rollout be scored again."""
    results = (item.output for item in response.output if item.type == "function_call_output")
    for call, result in zip(response.tool_calls, results, strict=False):
        if result == _PLACED:
            yield Order.model_validate(json.loads(call.arguments or ""))
