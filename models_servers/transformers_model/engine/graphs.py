"""Decoding steps as CUDA graphs, one for each of a few batch sizes, captured when that size first comes."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

# Takes a step's inputs on the device, and gives what computes its states from whatever those hold by then.
Prepare = Callable[[torch.Tensor], Callable[[], torch.Tensor]]


def graph_size(rows: int) -> int:
    step = 8 if rows <= 32 else 32
    return -(-rows // step) * step


@dataclass(frozen=True)
class _Captured:
    inputs: torch.Tensor
    states: torch.Tensor
    replay: Callable[[], object]
    # It holds tensors that the graph reads.
    forward: Callable[[], torch.Tensor]


class DecodeGraphs:
    def __init__(self, prepare: Prepare) -> None:
        self._prepare = prepare
        self._captured: dict[int, _Captured] = {}
        self._pool: object = None

    def __len__(self) -> int:
        return len(self._captured)

    def run(self, inputs: torch.Tensor) -> torch.Tensor:
        """The result is good until the next call."""
        size = inputs.shape[1]
        if size not in self._captured:
            static = inputs.clone()
            forward = self._prepare(static)
            self._captured[size] = _Captured(static, *self._capture(forward), forward)
        captured = self._captured[size]
        captured.inputs.copy_(inputs)
        captured.replay()
        return captured.states

    def _capture(self, forward: Callable[[], torch.Tensor]) -> tuple[torch.Tensor, Callable[[], object]]:
        """Each pass writes the same keys and values again, so more of them do no harm."""
        # The first compiles and picks kernels.
        forward()
        # A model that reads a value on the host can't be captured, and failing during a capture can spoil the stream.
        torch.cuda.set_sync_debug_mode("error")
        try:
            forward()
        finally:
            torch.cuda.set_sync_debug_mode("default")
        self._pool = self._pool or torch.cuda.graph_pool_handle()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, self._pool, capture_error_mode="thread_local"):
            states = forward()
        return states, graph.replay
