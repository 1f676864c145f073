"""A policy for simulators: a batch of observations in; chunks of actions, their log-probs and values out."""

import contextlib
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Annotated, ClassVar

from fastapi import Query
from pydantic import Field
from starlette.routing import BaseRoute

from models_servers.acting import ActQuery, spaces_of
from models_servers.tokens.weight_store import WeightStore
from ng_core.config.capabilities import Capability
from ng_core.config.schema import Count, Operational, ResourcesRef, ServerConfig, name_or_code
from ng_core.jsontext import Json
from ng_core.protocol.arrays import pack, unpack
from ng_core.protocol.body import check
from ng_core.protocol.weights import WeightsOrigin
from ng_core.server.base import Server
from ng_core.server.call import BinaryReply, Call
from ng_core.server.channel import Channel
from ng_core.server.routes import BINARY_BODY, Route


class ActionModelConfig(ServerConfig):
    """The model is a policy for simulators, which turns observations into chunks of actions."""

    aliases: ClassVar[dict[str, str]] = {"entrypoint": "network"}

    resources_server: ResourcesRef = Field(description="The simulator whose spaces shape the network.")
    network: Annotated[str, name_or_code(("mlp", "cnn"))] = Field(
        default="mlp",
        description="`mlp` sees the state, and `cnn` the images too. Your own `torch.nn.Module` is written as "
        "`file.py:Class`.",
    )
    network_kwargs: Json = Field(
        default_factory=dict,
        description="Arguments of the network's class. The built-in ones take `hidden_sizes` (default `[64, 64]`), the "
        "first `log_std` (0), and `normalize_state` (false), which whitens by all states trained on.",
    )
    chunk_size: Count = Field(
        default=1,
        description="Actions from one observation. Those after an episode's end are dropped and carry no loss.",
    )
    model_name: Path | None = Field(
        default=None,
        description="A folder of safetensors files to start from, such as a run's `final/`; the other fields must "
        "describe the same network. Unset, the weights are random.",
    )
    device: Annotated[str, Field(pattern=r"^(auto|cpu|cuda(:\d+)?)$"), Operational] = Field(
        default="auto", description="`cpu`, `cuda`, `cuda:N`, or `auto` for a GPU if there is one."
    )
    threads: Annotated[Count, Operational] = Field(
        default=1, description="How many threads torch uses. A small network is fastest on one thread of a CPU."
    )

    def declared_capabilities(self) -> set[Capability]:
        return {Capability.GIVES_ACTIONS}

    def extras(self) -> dict[str, str]:
        return {"gymnasium": "torch numpy safetensors websockets"}


class ActionModel(Server):
    """It computes on the event loop. A thread would cost more than a small network does, and a lock for the weights."""

    kind = "responses_api_models"
    config: ActionModelConfig

    @contextlib.asynccontextmanager
    async def lifespan(self) -> AsyncIterator[None]:
        from models_servers.action_model.sampler import Sampler
        from ng_core.modeling.action_policy import Blueprint

        config = self.config
        shape = config.model_dump(include={"network", "network_kwargs", "chunk_size"})
        blueprint = Blueprint(**shape, spaces=await spaces_of(config.resources_server.name, self.context))
        self._sampler = Sampler(blueprint, config.device, config.threads, config.model_name)
        name = str(config.model_name.resolve()) if config.model_name else ""
        origin = WeightsOrigin(model_name=name, blueprint=blueprint.model_dump())
        self._store = WeightStore(self.context.state_dir, origin)
        await self._store.attach(self._sampler, [self._sampler.policy.shapes], tied_embeddings=False)
        yield

    def routes(self) -> list[BaseRoute]:
        act = Route("POST", "/act", self.act, response_class=BinaryReply, openapi_extra=BINARY_BODY)
        channel = Channel("/act", lambda _, query, body: self._act(check(ActQuery, query), body))
        return [act, channel, *self._store.routes()]

    async def act(self, query: Annotated[ActQuery, Query()], call: Call) -> BinaryReply:
        """Observations in; actions, log-probs and values out. Both are safetensors files."""
        return BinaryReply(self._act(query, call.data))

    def _act(self, query: ActQuery, body: bytes) -> bytes:
        return pack(self._sampler.act(unpack(body), query.seed, query.greedy))
