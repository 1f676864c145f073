"""Use a model server's traces and weight routes as a trainer would."""

import asyncio
import contextlib
import secrets

import openai

from ng_core.client.addresses import Directory, ServerInstance
from ng_core.client.mesh import Mesh
from ng_core.modeling.weights import push_weights
from ng_core.protocol.episode import Trace, claim
from tests.support.project import request
from trainer_server.weight_sync.broadcast import Broadcaster


class Traced:
    def __init__(self, url, headers=None):
        self.url, self.headers = f"{url}/rollouts/test.{secrets.token_hex(4)}", headers
        self.base = url + request(self.url, headers=headers, method="PUT").json["path"] + "/v1"
        self.client = openai.OpenAI(base_url=self.base, api_key="unused", max_retries=0)

    def trace(self):
        return Trace.model_validate(request(self.url, headers=self.headers).json)

    def sequences(self):
        return claim(self.trace(), [None])[0].sequences

    def chat(self, messages, **settings):
        return self.client.chat.completions.create(model="any", messages=messages, **settings)


def sampled(sequence):
    return [sequence.ids[turn.start : turn.end] for turn in sequence.turns]


def push(url, folder, version, **options):
    with_mesh(url, lambda mesh: push_weights(mesh, "model", folder, version, **options))


def broadcast(url, folder, version):
    async def send(mesh):
        with contextlib.closing(Broadcaster(mesh, "model", through_the_host=True)) as broadcaster:
            await broadcaster.push(folder, version)

    with_mesh(url, send)


def with_mesh(url, work):
    async def go():
        model = ServerInstance(process_name="model", server_type="", name="", url=url)
        directory = Directory(instances=[model], unreachable_timeout=5, max_body_bytes=2**26)
        async with contextlib.aclosing(Mesh(directory)) as mesh:
            await work(mesh)

    asyncio.run(go())
