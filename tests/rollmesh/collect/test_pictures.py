"""Pictures from a dataset, a tool and an environment's turn, on their way to a hosted model and into an export."""

import json

import pytest

from ng_core.datasets.chats import read_chat
from ng_core.datasets.options import DatasetOptions
from ng_core.protocol.picture_parts import addresses_in
from tests.support.pictures import noise, url_of
from tests.support.project import mesh
from tests.support.training import lines

pytestmark = pytest.mark.lifecycle
ENVIRONMENT = """
    from pathlib import Path

    import PIL.Image

    from ng_core import Environment, Picture, tool

    class Window(Environment):
        has_shown = False

        @tool
        def get_weather(self, city: str):
            if self.task.echoes:
                return [{"type": "input_image", "image_url": Path("1.png").absolute().as_uri()}]
            return [f"In {city}:", Picture(Path("1.png"))]

        def user_turn(self, response):
            if not self.has_shown:
                self.has_shown = True
                return ["And now?", PIL.Image.open("2.png")]

        def verify(self, response):
            return 1
"""


@pytest.mark.parametrize("api", ["responses", "chat"])
def test_the_endpoint_gets_each_picture(project, upstream, api):
    for seed in range(3):
        noise(seed).save(project.folder / f"{seed}.png")
    project.write("env.py", ENVIRONMENT)
    model = {"openai_model": {"base_url": f"{upstream.origin}/v1", "model_name": "any", "api": api}}
    project.write("mesh.yaml", mesh(model, {"mine": {"entrypoint": "env.py"}}))
    row = {"prompt": "<image>Weather?", "images": ["0.png"], "echoes": False}
    project.write("in.jsonl", [row, {"prompt": "Weather?", "echoes": True}])
    project.collect()
    project.assert_each_scored_once(2)
    bodies = [seen.body for seen in upstream.seen]
    last = max(bodies, key=lambda body: json.dumps(body).count("data:image"))
    items = last.get("input") or last["messages"]
    parts = [(item.get("role"), item.get("content") or item.get("output")) for item in items]
    found = [
        (role, p["image_url"])
        for role, content in parts
        if isinstance(content, list)
        for p in content
        if "image_url" in p
    ]
    if api == "chat":
        assert found == [("user", {"url": url_of(seed), "detail": "auto"}) for seed in range(3)]
    else:
        assert found == [("user", url_of(0)), (None, url_of(1)), ("user", url_of(2))]
    assert not any(addresses_in(bodies)), "a result that only looks like a picture must stay text"

    project.run("ng_export", "out.jsonl")
    exported = max(lines(project.folder / "out_sft.jsonl"), key=lambda row: json.dumps(row).count("data:image"))
    [chat] = read_chat(exported, DatasetOptions(), 64)["transcripts"]
    shown = [
        (message["role"], part["image_url"]["url"])
        for message in chat["messages"]
        if isinstance(message["content"], list)
        for part in message["content"]
        if "image_url" in part
    ]
    assert shown == [("user", url_of(0)), ("tool", url_of(1)), ("user", url_of(2))]
