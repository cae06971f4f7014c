"""All that `jit` asks of CUDA. The tests put a stand-in here, with which the rest runs on CPUs."""

import atexit
import contextlib
import functools
import gc
import weakref
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import UntypedStorage

from functional_fsdp import _torch


class Recording(NamedTuple):
    """What a capture leaves behind."""

    replay: Callable[[], None]
    is_older: Callable[[UntypedStorage], bool]  # Whether the memory was allocated before the capture.
    is_reset: Callable[[], bool] = lambda: False  # Whether it was destroyed, with the process groups.


class Graphs:
    """One device's graphs. They share a pool, since each one's results are copied out before the next one runs."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device)
        self._living: weakref.WeakSet[torch.cuda.CUDAGraph] = weakref.WeakSet()
        # NCCL will not close a communicator that a graph refers to. At exit this runs before our own handler.
        atexit.register(self._reset)
        _torch.before_shutdown(self._reset)

    @contextlib.contextmanager
    def aside(self) -> Iterator[None]:
        """Runs a block on the side stream. A capture needs one of its own, and the warm-up makes its workspaces."""
        current = torch.cuda.current_stream(self._device)
        self._stream.wait_stream(current)
        try:
            with torch.cuda.stream(self._stream):
                yield
        finally:
            current.wait_stream(self._stream)

    @contextlib.contextmanager
    def capturing(self) -> Iterator[Recording]:
        """Records the block's kernels and collectives, and runs none of them."""
        torch.cuda.synchronize(self._device)
        gc.collect()  # A graph must not be destroyed in the middle of a capture.
        torch.cuda.empty_cache()  # The pool cannot use what the warm-up left in the cache.
        blocks = (block for segment in torch.cuda.memory_snapshot() for block in segment["blocks"])
        older = {block["address"] for block in blocks if block["state"] == "active_allocated"}
        graph = torch.cuda.CUDAGraph()
        sibling = next(iter(self._living), None)  # A pool ends with its last graph.
        with self.aside():
            # Other threads, such as the one that pins a loader's batches, may go on using CUDA.
            graph.capture_begin(pool=sibling.pool() if sibling else None, capture_error_mode="thread_local")
            try:
                yield Recording(
                    graph.replay,
                    lambda storage: storage.data_ptr() in older,
                    lambda: graph not in self._living,
                )
            except BaseException:
                with contextlib.suppress(RuntimeError, Warning):  # The step's own error says more.
                    graph.capture_end()
                raise
            graph.capture_end()
        self._living.add(graph)

    def _reset(self) -> None:
        for graph in self._living:
            graph.reset()
        self._living.clear()


@functools.cache
def graphs_on(device: torch.device) -> Graphs | None:
    """The device's graphs, or None if it cannot have any."""
    return Graphs(device) if device.type == "cuda" else None
