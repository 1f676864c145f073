"""Against a real model server."""

import asyncio
import contextlib

from ng_core.client.addresses import Directory
from ng_core.client.mesh import Mesh
from ng_core.protocol.weights import Abilities
from tests.support.project import mesh, request
from tests.support.tracing import FolderLearner, source_of
from trainer_server.collocation import Collocation
from trainer_server.config import TrainerConfig
from trainer_server.weight_sync.sync import WeightSync


def test_weights_go_over_http_where_no_disk_is_shared_and_again_if_they_are_lost(project, guesser):
    running = project.start_mesh(mesh({"transformers_model": {"model_name": str(guesser)}}))
    weights, paths = f"{running.url('model')}/weights", []

    class OtherMachine(Mesh):
        async def call(self, key, path, body=None, **options):
            if body and b'"path"' in body:
                paths.append(body := body.replace(b"/sync/", b"/not/here/"))
            return await super().call(key, path, body, **options)

    async def go():
        directory = Directory(instances=[running.instance("model")], unreachable_timeout=5, max_body_bytes=4096)
        async with contextlib.aclosing(OtherMachine(directory)) as client:
            sync = WeightSync(client, TrainerConfig(model_server="model", sources={}), project.folder / "sync")
            sync.choose_transport(source_of(FolderLearner(guesser)), Abilities(), Collocation())
            for version in (1, 2):
                await sync.publish(version)
                assert request(weights).json["version"] == version
            assert request(weights, {"version": 0, "path": str(guesser)}).json["version"] == 0
            await sync.repair()
            sync.close()

    asyncio.run(go())
    assert (request(weights).json["version"], len(paths)) == (2, 1)
    assert len(list((project.folder / "sync").iterdir())) == 1
