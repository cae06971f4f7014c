"""Copies between pinned host memory and the device, on a stream of their own, beside the computation."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor


class Courier:
    """On the CPU it makes the same copies, so the same code runs with and without a GPU."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._streams = device, torch.get_device_module(device)
        self._stream = self._streams.Stream()

    def on_host(self, like: Tensor) -> Tensor:
        """An empty tensor that the device can copy to and from while the host goes on."""
        return torch.empty(like.shape, dtype=like.dtype, device="cpu", pin_memory=self._device.type != "cpu")

    def upload(self, tensors: Sequence[Tensor]) -> Callable[[], list[Tensor]]:
        return self._copy([torch.empty_like(tensor, device=self._device) for tensor in tensors], list(tensors))

    def download(self, tensors: Sequence[Tensor]) -> Callable[[], list[Tensor]]:
        return self._copy(list(map(self.on_host, tensors)), list(tensors))

    def _copy(self, targets: list[Tensor], sources: list[Tensor]) -> Callable[[], list[Tensor]]:
        done = self._streams.Event()
        self._stream.wait_stream(self._streams.current_stream())  # It made the sources, or last used the targets.
        with self._streams.stream(self._stream):
            for target, source in zip(targets, sources, strict=True):
                target.copy_(source, non_blocking=True)
            done.record()

        def wait() -> list[Tensor]:
            done.synchronize()  # The host may next change the sources, or read the targets.
            sources.clear()
            return targets

        return wait
