"""A `python_agent`'s function that holds the conversation which its row names."""

import importlib


def converse(task, base_url):
    client = importlib.import_module(f"tests.support.clients.with_{task['client']}")
    said = getattr(client, task["conversation"])(base_url, *task["arguments"])
    return {"reward": 1, "said": said if isinstance(said, str) else said.model_dump()}
