"""What the model's code did to its weights during one call, apart from writing values to them."""

import collections
from typing import NamedTuple

import torch
from torch import Tensor

from functional_fsdp._comm.messages import Weight
from functional_fsdp._tracing import jit_trace

from .call_info import CallInfo
from .fetcher import WeightFetcher
from .write_detector import changes

POINTED_WEIGHTS = 8  # How many are kept alive because a kernel has their pointer.


class ModelEdits:
    """A handle's own flag, dtype and `.grad` cannot change, so they are kept here, by the weight's index."""

    def __init__(self, requires_grad: list[bool]) -> None:
        self._initial = requires_grad
        self.requires_grad = list(requires_grad)  # As the model sees it.
        self.frozen: set[int] = set()  # Live weights whose flag the model turned off.
        self.widened: dict[int, torch.dtype] = {}  # Weights that the model cast, as by `module.float()`.
        self.grads: dict[int, Tensor] = {}  # Whole, from a backward pass inside the call.

    def set_requires_grad(self, index: int, requires_grad: bool, is_live: bool) -> None:
        self.requires_grad[index] = requires_grad
        if is_live and requires_grad:
            self.frozen.discard(index)
        elif is_live:
            self.frozen.add(index)

    def changed_flags(self) -> dict[int, bool]:
        """Those that are not what they were when the call opened."""
        if self.requires_grad == self._initial:
            return {}
        return {index: now for index, now in enumerate(self.requires_grad) if now != self._initial[index]}

    def thaw(self) -> None:
        """From here on no gradient is dropped for a flag that the call turned off."""
        self.frozen.clear()

    def set_dtype(self, weight: Weight, dtype: torch.dtype) -> None:
        if dtype == weight.meta.dtype:
            self.widened.pop(weight.index, None)
        else:
            self.widened[weight.index] = dtype

    def set_grad(self, index: int, grad: Tensor | None) -> None:
        if grad is None:
            self.grads.pop(index, None)
        else:
            self.grads[index] = grad

    def add_grad(self, index: int, grad: Tensor) -> None:
        self.grads[index] = self.grads[index] + grad if index in self.grads else grad.clone()

    def take_grad(self, index: int) -> Tensor | None:
        return self.grads.pop(index, None)

    def discard_grads(self) -> None:
        self.grads = {}


class _Pointee(NamedTuple):
    whole: Tensor
    weight: Weight | None  # None for a private copy, which may be written to.
    stream: torch.cuda.Stream | None  # The kernel's, if that is a side stream.


class RawPointers:
    """Keeps whole weights alive while a kernel may have their `data_ptr()`, and then looks for writes through it."""

    def __init__(self, call: CallInfo, fetcher: WeightFetcher) -> None:
        self._call = call
        self._fetcher = fetcher
        self._alive: collections.deque[_Pointee] = collections.deque()
        self._checks: list[tuple[Weight, Tensor]] = []

    def keep_alive(self, whole: Tensor, weight: Weight | None) -> None:
        """`weight` is given if `whole` is the gathered tensor itself, a write to which would be lost."""
        side = self._call.stream.side()
        if not any(whole is kept.whole and side == kept.stream for kept in self._alive):
            self._alive.append(_Pointee(whole, weight, side))
            self._let_go(but=POINTED_WEIGHTS)

    def take_checks(self) -> list[tuple[Weight, Tensor]]:
        """At the end of the call: flags, still on the device, that are set where a weight was written to."""
        self._let_go(but=0)
        checks = self._checks
        self._checks = []
        return checks

    def discard(self) -> None:
        self._alive.clear()

    def _let_go(self, but: int) -> None:
        call = self._call
        while len(self._alive) > but:
            whole, weight, stream = self._alive.popleft()
            if weight and call.is_running and not jit_trace.is_capturing():
                call.stream.take((), stream)
                with call.stream.entered():
                    self._checks += [(weight, flag) for flag in changes([self._fetcher.rows_of(weight, whole)])]
