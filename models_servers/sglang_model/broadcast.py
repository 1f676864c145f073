"""SGLang's side of a broadcast. Its scheduler would wait half an hour for a member or a sender that has died."""

import asyncio
import itertools
import math
from collections.abc import Iterator
from typing import Literal

from models_servers.hosted.upstream import Endpoint, UpstreamError
from models_servers.tokens.engine_silence import LOOKS, SILENT_SECONDS
from ng_core.jsontext import Json
from ng_core.protocol.body import Body
from ng_core.protocol.error_types import ErrorType
from ng_core.protocol.errors import MeshError
from ng_core.protocol.weights import TORCH_TYPES, Broadcast

# SGLang holds all tensors of one call at once, beside its model and its cache.
_BUCKET_ELEMENTS = 2**28
# In 16 bits, a third of what a network of 1 Gbit/s carries.
_SLOWEST_ELEMENTS_PER_SECOND = 2e7
_CONNECT_SECONDS = 20


class Updated(Body):
    success: Literal[True]


class Receiver:
    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        # The group that it has not yet left.
        self._group: Json | None = None

    async def receive(self, broadcast: Broadcast, first_rank: int, *, limits_calls: bool) -> None:
        """`limits_calls` is for where nothing else would show that a member has frozen, since all wait for that one.

        After a failure it asks nothing more of the engine, which may not answer until the sender has ended.
        """
        watching = asyncio.create_task(self._abandon_without_sender(broadcast))
        try:
            await self._receive(broadcast, first_rank, limits_calls)
        finally:
            watching.cancel()

    async def _receive(self, broadcast: Broadcast, first_rank: int, limits_calls: bool) -> None:
        def patience(elements: int) -> float | None:
            return SILENT_SECONDS + elements / _SLOWEST_ELEMENTS_PER_SECOND if limits_calls else None

        # Both are left open by a broadcast that breaks off.
        await self._call_unless_refused("end_weight_update", {})
        await self._leave_group()
        group = self._group = {"group_name": broadcast.name}
        where = {"master_address": broadcast.host, "master_port": broadcast.port, "backend": broadcast.backend}
        ranks = {"rank_offset": first_rank, "world_size": broadcast.receivers + 1}
        await self._call_together("init_weights_update_group", where | ranks | group, patience(0))
        await self._endpoint.call("begin_weight_update", {}, Updated)
        for bucket in _buckets(broadcast):
            elements = sum(map(math.prod, bucket["shapes"]))
            await self._call_together("update_weights_from_distributed", bucket | group, patience(elements))
        await self._endpoint.call("end_weight_update", {}, Updated)
        await self._leave_group()

    async def _call_together(self, route: str, body: Json, seconds: float | None) -> None:
        try:
            async with asyncio.timeout(seconds):
                await self._endpoint.call(route, body, Updated)
        except TimeoutError:
            message = f"the broadcast has made no progress for {seconds:.0f} s, as when one engine is frozen"
            raise UpstreamError(ErrorType.UPSTREAM_UNAVAILABLE, message) from None

    async def _leave_group(self) -> None:
        if self._group:
            await self._call_unless_refused("destroy_weights_update_group", self._group)
            self._group = None

    async def _call_unless_refused(self, route: str, body: Json) -> None:
        try:
            await self._endpoint.call(route, body, None)
        except UpstreamError as error:
            if error.type == ErrorType.UPSTREAM_UNAVAILABLE:
                raise

    async def _abandon_without_sender(self, broadcast: Broadcast) -> None:
        while True:
            await asyncio.sleep(SILENT_SECONDS / LOOKS)
            try:
                await require_listening(broadcast)
            except MeshError as error:
                self._endpoint.abandon_calls(0, error.message)


async def require_listening(broadcast: Broadcast) -> None:
    try:
        _, writer = await asyncio.wait_for(asyncio.open_connection(broadcast.host, broadcast.port), _CONNECT_SECONDS)
    except OSError as error:
        message = f"the sender can't be reached at {broadcast.host}:{broadcast.port}: {str(error) or 'no answer'}"
        raise MeshError(ErrorType.BAD_WEIGHTS, message, status=502, retryable=True) from None
    writer.close()


def _buckets(broadcast: Broadcast) -> Iterator[Json]:
    ends = itertools.accumulate(math.prod(shape) for _, _, shape in broadcast.tensors)
    for _, bucket in itertools.groupby(broadcast.tensors, lambda _: next(ends) // _BUCKET_ELEMENTS):
        names, dtypes, shapes = zip(*bucket, strict=True)
        yield {"names": names, "dtypes": [TORCH_TYPES[dtype] for dtype in dtypes], "shapes": shapes}
