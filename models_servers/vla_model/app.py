"""A vision-language-action model as the policy of a simulator."""

import asyncio
import contextlib
import os
from collections.abc import AsyncIterator, Iterator, Mapping
from pathlib import Path
from typing import Annotated, Literal

from fastapi import Query
from pydantic import Field
from starlette.routing import BaseRoute

from models_servers.acting import ActQuery, spaces_of
from models_servers.vla_model.weight_store import TrainedWeightStore
from ng_core.background import alongside
from ng_core.config.capabilities import Capability
from ng_core.config.schema import Count, Operational, ResourcesRef, ServerConfig
from ng_core.config.tree import KeyPath
from ng_core.modeling.identity import folder_digest, hub_commit
from ng_core.modeling.vla.blueprint import VlaBlueprint, VlaFields
from ng_core.protocol.arrays import pack, unpack
from ng_core.protocol.body import check
from ng_core.protocol.weights import WeightsOrigin
from ng_core.server.base import Server
from ng_core.server.call import BinaryReply, Call
from ng_core.server.channel import Channel
from ng_core.server.routes import BINARY_BODY, Route


class VlaConfig(VlaFields, ServerConfig):
    """The model is π0, π0.5, SmolVLA, OpenVLA or OpenVLA-OFT, as the policy of a simulator."""

    resources_server: ResourcesRef = Field(description="The simulator whose cameras and state it gets.")
    weights: Path | None = Field(
        default=None,
        description="To evaluate a run's checkpoint or `best`: that folder, whose weights go on top of the model's.",
    )
    device: Annotated[str, Field(pattern=r"^(auto|cpu|cuda(:\d+)?)$"), Operational] = Field(
        default="auto", description="`cpu`, `cuda`, `cuda:N`, or `auto` for a GPU if there is one."
    )
    dtype: Literal["auto", "float32", "bfloat16"] = Field(
        default="auto", description="The type that it computes in; `auto` is bfloat16 on a GPU, else float32."
    )
    max_batch_size: Annotated[Count, Operational] = Field(
        default=64, description="The most observations in one pass. Those of all waiting rollouts go together."
    )
    threads: Annotated[Count | None, Operational] = Field(
        default=None, description="How many threads torch uses. Unset, it follows OMP_NUM_THREADS."
    )

    def declared_capabilities(self) -> set[Capability]:
        return {Capability.GIVES_ACTIONS, Capability.IS_VLA} | (
            {Capability.HAS_ACTION_EXPERT} if self.is_flow else set()
        )

    def extras(self) -> dict[str, str]:
        if self.family == "smolvla":
            return {"smolvla": "lerobot websockets"}
        return {"vla": "torch torchvision transformers timm peft websockets"}

    def conflicts(self, servers: Mapping[str, ServerConfig]) -> Iterator[tuple[KeyPath, str]]:
        return self.misfits()

    def digests_of_fields(self) -> dict[str, str | None]:
        if self.model_name is None:
            return {}
        if os.path.isdir(self.model_name):
            return {"model's folder": folder_digest(Path(self.model_name))}
        return {"revision": hub_commit(self.model_name, self.revision)}


class VlaModel(Server):
    kind = "responses_api_models"
    config: VlaConfig

    @contextlib.asynccontextmanager
    async def lifespan(self) -> AsyncIterator[None]:
        from models_servers.vla_model.sampler import Sampler

        config = self.config
        fields = config.model_dump(include=set(VlaFields.model_fields))
        if config.model_name and os.path.isdir(config.model_name):
            fields["model_name"] = os.path.abspath(config.model_name)
        blueprint = VlaBlueprint(**fields, spaces=await spaces_of(config.resources_server.name, self.context))
        options = config.model_dump(include={"weights", "device", "dtype", "max_batch_size", "threads"})
        self._sampler = await asyncio.to_thread(Sampler, blueprint, **options)
        origin = WeightsOrigin(model_name=blueprint.model_name or "", blueprint=self._sampler.described())
        self._store = TrainedWeightStore(self.context.state_dir, origin)
        await self._store.attach(self._sampler, [], tied_embeddings=False)
        with alongside(self._sampler.serve_forever()):
            yield

    def routes(self) -> list[BaseRoute]:
        act = Route("POST", "/act", self.act, response_class=BinaryReply, openapi_extra=BINARY_BODY)
        channel = Channel("/act", lambda _, query, body: self._act(check(ActQuery, query), body))
        return [act, channel, *self._store.routes()]

    async def act(self, query: Annotated[ActQuery, Query()], call: Call) -> BinaryReply:
        """Observations in; actions, log-probs and values out. Both are safetensors files."""
        return BinaryReply(await self._act(query, call.data))

    async def _act(self, query: ActQuery, body: bytes) -> bytes:
        return pack(await self._sampler.act(unpack(body), query.seed, query.greedy))
