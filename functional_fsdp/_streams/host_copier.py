"""Copies between pinned host memory and the device, on a stream for each direction, beside the computation."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor


class HostCopier:
    """For `offload`. On the CPU it makes the same copies, so the same code runs with and without a GPU."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._streams = torch.get_device_module(device)
        self._up = self._streams.Stream(device)
        self._down = self._streams.Stream(device)  # A GPU copies both ways at once.

    def on_host(self, like: Tensor) -> Tensor:
        """An empty tensor that the device can copy to and from while the host goes on."""
        return torch.empty(like.shape, dtype=like.dtype, device="cpu", pin_memory=self._device.type != "cpu")

    def upload(self, tensors: Sequence[Tensor]) -> Callable[[], list[Tensor]]:
        targets = [torch.empty_like(tensor, device=self._device) for tensor in tensors]
        # A copy from pageable memory would hold the host until the stream's earlier work is over.
        sources = [tensor.pin_memory() if self._device.type != "cpu" else tensor for tensor in tensors]
        return self._copy(self._up, targets, sources)

    def download(self, tensors: Sequence[Tensor]) -> Callable[[], list[Tensor]]:
        return self._copy(self._down, list(map(self.on_host, tensors)), list(tensors))

    def _copy(
        self, stream: torch.cuda.Stream, targets: list[Tensor], sources: list[Tensor]
    ) -> Callable[[], list[Tensor]]:
        done = self._streams.Event()
        stream.wait_stream(self._streams.current_stream(self._device))  # It made the sources, or last used the targets.
        with self._streams.stream(stream):
            for target, source in zip(targets, sources, strict=True):
                target.copy_(source, non_blocking=True)
            done.record()

        def wait() -> list[Tensor]:
            done.synchronize()  # The host may next change the sources, or read the targets.
            sources.clear()
            return targets

        return wait


def empty_as(tensor: Tensor) -> Tensor:
    """For the next value of a shard, which is pinned if this one is. `empty_like` and `clone` drop that."""
    return torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device, pin_memory=tensor.is_pinned())


def moved_to(device: torch.device, tensor: Tensor) -> Tensor:
    """An upload need not wait for the device, unless it is from pinned memory, which the host might change too soon."""
    if tensor.device == device:
        return tensor
    return tensor.to(device, non_blocking=tensor.is_cpu and not tensor.is_pinned())
