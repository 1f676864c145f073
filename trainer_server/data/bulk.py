"""The bulky arrays of a simulator's episodes, from the agent to a step's table. They are in memory once throughout."""

import contextlib
import math
import mmap
from collections.abc import Iterable
from typing import TYPE_CHECKING

from ng_core.protocol.arrays import Array, Arrays
from ng_core.protocol.episode import BulkRows, Episode, Transitions
from ng_core.protocol.error_types import ErrorType
from ng_core.protocol.errors import MeshError
from ng_core.protocol.rollout import Rollout

if TYPE_CHECKING:
    from ng_core.client.mesh import Mesh

_PAGE_BYTES = 4 << 20
# Smaller arrays are left to the allocator, because a process may have only so many mappings.
_OWN_MAPPING_BYTES = 1 << 20


async def fetch_bulk(mesh: "Mesh", agent: str, episode: Episode) -> None:
    """Fill each payload's `fetched`, and then let the agent forget the rollout."""
    rollout = None
    try:
        for index, trajectory in enumerate(episode.trajectories):
            if isinstance(payload := trajectory.payload, Transitions) and payload.bulk:
                rollout = Rollout(payload.bulk.rollout)
                for name, described in payload.bulk.arrays.items():
                    payload.fetched[name] = array = _empty(described.shape, described.dtype)
                    await _fill(array, mesh, agent, rollout, index, name)
    finally:
        if rollout:
            with contextlib.suppress(MeshError):  # Its lease will run out.
                await mesh.call(agent, "/close_session", b"", rollout=rollout, wait=False)


def join_bulk(payloads: list[Transitions]) -> Arrays:
    """Concatenate what was fetched. Each payload gives up its own copy at once, for a view of the result."""
    table = {}
    for name, described in (payloads[0].bulk.arrays if payloads[0].bulk else {}).items():
        length = sum(len(payload.fetched[name]) for payload in payloads)
        table[name] = _empty([length, *described.shape[1:]], described.dtype)
        start = 0
        for payload in payloads:
            rows = table[name][start : start + len(payload.fetched[name])]
            rows[:] = payload.fetched[name]
            payload.fetched[name] = rows
            start += len(rows)
    return table


def drop_bulk(episodes: Iterable[Episode]) -> None:
    for episode in episodes:
        for trajectory in episode.trajectories:
            if isinstance(trajectory.payload, Transitions):
                trajectory.payload.fetched.clear()


async def _fill(array: Array, mesh: "Mesh", agent: str, rollout: Rollout, trajectory: int, name: str) -> None:
    import numpy

    rows_per_page = max(1, min(_PAGE_BYTES, mesh.max_body_bytes) // max(1, array[:1].nbytes))
    for first in range(0, len(array), rows_per_page):
        rows = array[first : first + rows_per_page]
        wanted = BulkRows(trajectory=trajectory, name=name, first=first, count=len(rows))
        data = await mesh.call(agent, "/bulk", wanted.model_dump_json().encode(), rollout=rollout)
        if len(data) != rows.nbytes:
            message = f"/bulk gave {len(data)} bytes of '{name}', not {rows.nbytes}"
            raise MeshError(ErrorType.BAD_REPLY, message, server=agent)
        rows[:] = numpy.frombuffer(data, array.dtype).reshape(rows.shape)


def _empty(shape: list[int], dtype: str) -> Array:
    """A mapping takes memory only as it is filled, and returns it when it is freed, which the allocator may not."""
    import numpy

    kind = numpy.dtype(dtype)
    size = math.prod(shape) * kind.itemsize
    if size < _OWN_MAPPING_BYTES:
        return numpy.empty(shape, kind)
    return numpy.frombuffer(mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE), kind).reshape(shape)
