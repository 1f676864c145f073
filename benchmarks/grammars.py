"""Structured output on the embedded engine: how many replies finish and fit, and what a grammar costs.

For the cost, both sides get the same 64 prompts, which ask for more than the limit allows. So both have full batches.
"""

import argparse
import asyncio
import json
import random
import time
from statistics import median
from typing import Any

import aiohttp
import jsonschema

from benchmarks.model_server import model_server

Json = dict[str, Any]
SUBJECTS = ["a city", "a book", "an animal", "a recipe", "a planet", "a song", "an order in a shop", "a football match"]
TEXT = {"type": "string"}
FIELDS: Json = {
    "name": TEXT,
    "title": TEXT,
    "summary": {"type": "string", "maxLength": 120},
    "code": {"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"},
    "date": {"type": "string", "format": "date"},
    "year": {"type": "integer"},
    "rating": {"type": "integer", "minimum": 1, "maximum": 5},
    "price": {"type": "number", "minimum": 0},
    "popular": {"type": "boolean"},
    "size": {"enum": ["small", "medium", "large"]},
    "nickname": {"anyOf": [TEXT, {"type": "null"}]},
    "tags": {"type": "array", "items": TEXT},
    "scores": {"type": "array", "items": {"type": "integer"}, "minItems": 2, "maxItems": 4},
    "owner": {"$ref": "#/$defs/Person"},
    "fans": {"type": "array", "items": {"$ref": "#/$defs/Person"}, "maxItems": 3},
}
PERSON = {"type": "object", "properties": {"name": TEXT, "age": {"type": "integer"}}, "required": ["name"]}


def random_schema(draw: random.Random) -> Json:
    names = draw.sample(sorted(FIELDS), draw.randint(2, 5))
    required = [name for name in names if draw.random() < 0.8]
    return {"type": "object", "properties": {name: FIELDS[name] for name in names}, "required": required}


def request(prompt: str, schema: Json | None, limit: int) -> Json:
    body: Json = {"messages": [{"role": "user", "content": prompt}], "max_tokens": limit}
    if schema:
        body["response_format"] = {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}
    return body


async def ask_all(url: str, bodies: list[Json]) -> list[Json]:
    async def ask(body: Json) -> Json:
        async with session.post(f"{url}/v1/chat/completions", json=body, raise_for_status=True) as reply:
            return await reply.json()

    async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=3600)) as session:
        return await asyncio.gather(*map(ask, bodies))


def count_finished(url: str, count: int, limit: int) -> None:
    draw = random.Random(0)
    schemas = [random_schema(draw) | {"$defs": {"Person": PERSON}} for _ in range(count)]
    prompts = [f"Describe {draw.choice(SUBJECTS)} as JSON with {', '.join(one['properties'])}." for one in schemas]
    replies = asyncio.run(ask_all(url, [request(*pair, limit) for pair in zip(prompts, schemas, strict=True)]))
    choices = zip((reply["choices"][0] for reply in replies), schemas, strict=True)
    finished = [
        (choice["message"]["content"], schema) for choice, schema in choices if choice["finish_reason"] == "stop"
    ]
    checker = jsonschema.FormatChecker()
    fitting = sum(
        jsonschema.Draft202012Validator(schema, format_checker=checker).is_valid(json.loads(text))
        for text, schema in finished
    )
    distinct = len({json.dumps(schema) for schema in schemas})
    print(f"Under {distinct} schemas, {len(finished)} of {count} replies finish within {limit} tokens; {fitting} fit")


def compare_speed(url: str, rounds: int, limit: int) -> None:
    draw = random.Random(1)
    rates: dict[str, list[float]] = {"free": [], "grammar": []}
    for number in range(rounds + 1):
        for name, found in rates.items():
            bodies = []
            for place in range(64):
                # Each prompt and each schema is new, so that no cache has it.
                items = random_schema(draw) | {"title": f"{number}.{place}"}
                schema = {"type": "array", "items": items, "minItems": limit, "$defs": {"Person": PERSON}}
                prompt = f"{name[0]}{number}.{place}: Write an essay of 1000 words about {SUBJECTS[place % 8]}."
                bodies.append(request(prompt, schema if name == "grammar" else None, limit if number else 4))
            started = time.perf_counter()
            tokens = sum(reply["usage"]["completion_tokens"] for reply in asyncio.run(ask_all(url, bodies)))
            if number:  # The first round only warms up.
                found.append(tokens / (time.perf_counter() - started))
                print(f"{name:8} {found[-1]:7.1f} tokens/s; a mean reply has {tokens / len(bodies):.0f} tokens")
    free, constrained = map(median, rates.values())
    costs = [1 - own / other for other, own in zip(*rates.values(), strict=True)]
    spread = f"{median(costs):.1%} in the median round, and {min(costs):.1%} to {max(costs):.1%} in all"
    print(f"Medians: {constrained:.1f} against {free:.1f} tokens/s. A grammar costs {spread}")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.grammars", description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--replies", type=int, default=200, help="replies that may finish (%(default)s)")
    parser.add_argument("--rounds", type=int, default=7, help="rounds that count for the cost (%(default)s)")
    args = parser.parse_args()
    with model_server(args.model) as url:
        if args.replies:
            count_finished(url, args.replies, limit=512)
        if args.rounds:
            compare_speed(url, args.rounds, limit=64)


if __name__ == "__main__":
    main()
