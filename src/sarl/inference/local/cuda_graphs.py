"""Capture a function as a CUDA graph for each shape of its inputs, and replay it."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from sarl.model.device import stage_array

Outputs = tuple[Tensor, ...]
Replay = Callable[[], Outputs]


class CudaGraphRunner:
    """Valid while every tensor that the function uses besides its inputs keeps its address."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._capturer = device, CudaGraphCapturer(device)
        self._graphs: dict[tuple[int, ...], tuple[list[Tensor], Replay]] = {}

    def run(
        self, function: Callable[..., Outputs], arrays: Sequence[NDArray[Any]], sizes: Sequence[int]
    ) -> Outputs:
        """Return `function(*inputs)`. The next call overwrites the result.

        Args:
            function: The same in every call, and idempotent: a capture runs it once more.
            arrays: One-dimensional. Each is copied to the start of its input.
            sizes: The inputs' lengths. An element beyond its array has an arbitrary value.
        """
        sources, key = [stage_array(array, self._device) for array in arrays], tuple(sizes)
        inputs, replay = self._graphs.get(key, (None, None))
        inputs = inputs or [
            torch.zeros(size, dtype=source.dtype, device=self._device)
            for source, size in zip(sources, sizes, strict=True)
        ]
        for target, source in zip(inputs, sources, strict=True):
            target[: len(source)].copy_(source, non_blocking=True)
        if replay is None:
            replay = self._capturer.capture(partial(function, *inputs))
            self._graphs[key] = inputs, replay
        return replay()


class CudaGraphCapturer:
    """Its graphs share one memory pool, since only one runs at a time."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._pool = device, torch.cuda.graph_pool_handle()

    def capture(self, function: Replay) -> Replay:
        graph, stream = torch.cuda.CUDAGraph(), _get_capture_stream(self._device)
        main_stream = torch.cuda.current_stream(self._device)
        stream.wait_stream(main_stream)
        with torch.cuda.device(self._device), torch.cuda.stream(stream):
            function()  # Compilation and the allocation of workspaces cannot be captured.
            stream.synchronize()
            # Other threads may use the GPU meanwhile, as a dense retriever does.
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                outputs = function()
            finally:
                graph.capture_end()
        main_stream.wait_stream(stream)
        return partial(_replay_graph, graph, outputs)


@cache
def _get_capture_stream(device: torch.device) -> torch.cuda.Stream:
    """One for each device, since cuBLAS keeps a workspace for each stream."""
    return torch.cuda.Stream(device)


def _replay_graph(graph: Any, outputs: Outputs) -> Outputs:
    graph.replay()
    return outputs
