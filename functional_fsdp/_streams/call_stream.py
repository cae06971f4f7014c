"""The stream that a call began on. All of the library's work for that call runs there, whichever stream asks for it.

So the library's tensors need no care among themselves, and cross to another stream only here.
"""

import contextlib
from collections.abc import Iterable, Iterator
from typing import TypeVar

import torch
from torch import Tensor

from functional_fsdp import _torch
from functional_fsdp._schedule.pending import Stages

T = TypeVar("T")
_HERE = contextlib.nullcontext()


class CallStream:
    """A *side* stream is one that the model's code has switched to. On the CPU all of this does nothing."""

    __slots__ = ("_device", "own")

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.own = torch.cuda.current_stream(device) if device.type == "cuda" else None

    def side(self) -> torch.cuda.Stream | None:
        """The current stream, if it is another."""
        own = self.own
        # Every use of a weight asks. `torch.cuda.current_stream` parses its device and builds its result in Python.
        if own is None or torch.accelerator.current_stream(own.device_index).stream_id == own.stream_id:
            return None
        return torch.cuda.current_stream(self._device)

    def entered(self) -> contextlib.AbstractContextManager[object]:
        return _HERE if self.side() is None else torch.cuda.stream(self.own)

    def take(self, tensors: Iterable[Tensor], source: torch.cuda.Stream | None) -> None:
        """Makes what a side stream has computed safe to use here."""
        if source is not None and self.own is not None:
            _cross(tensors, source, self.own)

    def give(self, tensors: Iterable[Tensor] = ()) -> None:
        """Makes the library's work so far safe to use on the current stream."""
        if (side := self.side()) is not None and self.own is not None:
            _cross(tensors, self.own, side)

    def carry(self, stages: Stages[T]) -> Stages[T]:
        """The same message, whose stages all start here."""
        return stages if self.own is None else self._carried(stages)

    def _carried(self, stages: Stages[T]) -> Stages[T]:
        while True:
            try:
                with self.entered():
                    has_next = next(stages)
            except StopIteration as end:
                result: T = end.value
                return result
            yield has_next


def _cross(tensors: Iterable[Tensor], source: torch.cuda.Stream, target: torch.cuda.Stream) -> None:
    target.wait_stream(source)
    for tensor in _dense_parts(tensors):
        tensor.record_stream(target)  # Or the allocator would hand its memory out again as soon as it is freed.


def _dense_parts(tensors: Iterable[Tensor]) -> Iterator[Tensor]:
    for tensor in tensors:
        if tensor.is_cuda:
            yield from _torch.sparse_parts(tensor) if tensor.is_sparse else (tensor,)
