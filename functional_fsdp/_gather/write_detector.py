"""Finds the writes that PyTorch does not report, such as a kernel's through a pointer, by comparing values.

The answer is on the device, and a steady step must not wait for it. So a function's first calls wait, as do all
after one that wrote. For the others the answer is read when it has arrived, which may be during a later call.
"""

import collections
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from functional_fsdp._comm.messages import Weight
from functional_fsdp._comm.transport import as_bytes
from functional_fsdp._tracing import jit_trace

FIRST_CALLS = 2  # So many calls of each function wait for the answer.
BATCH_BYTES = 2**24  # Small tensors are compared together, up to this size.


class PendingCheck(NamedTuple):
    flag: Tensor  # On the host, once the event is over.
    event: torch.cuda.Event
    key: Hashable
    what: str


class WriteDetector:
    def __init__(self) -> None:
        self._calls: collections.Counter[Hashable] = collections.Counter()
        self._writers: set[Hashable] = set()
        self._awaited: collections.deque[PendingCheck] = collections.deque()

    def finds(self, flags: Sequence[Tensor], key: Hashable, what: str) -> bool:
        """Whether any flag is known by now to be set. `key` stands for the function."""
        if not flags or jit_trace.is_capturing():  # A capture cannot read the device. Its warm-up has waited.
            return False
        flag = torch.stack(list(flags)).any()
        key = (key, what)
        check = PendingCheck(flag.to("cpu", non_blocking=True), torch.get_device_module(flag.device).Event(), key, what)
        check.event.record()
        self._calls[key] += 1
        if not check.event.query():
            if self._calls[key] > FIRST_CALLS and key not in self._writers and not jit_trace.is_graphed():
                self._awaited.append(check)
                return False
            check.event.synchronize()
        return self._read(check)

    def raise_if_late(self) -> None:
        while self._awaited and not jit_trace.is_capturing() and self._awaited[0].event.query():
            if self._read(check := self._awaited.popleft()):
                raise RuntimeError(
                    f"an earlier call wrote to {check.what}, and that write was lost. A call does not wait for the "
                    "device to find such a write, unless one like it has made one. From now on it will."
                )

    def _read(self, check: PendingCheck) -> bool:
        if is_set := bool(check.flag):
            self._writers.add(check.key)
        return is_set


def changes(pairs: Sequence[tuple[Tensor, Tensor]]) -> list[Tensor]:
    """Flags, of which some are set if the bits of any pair differ. The tensors of a pair are alike in all else."""
    batches: list[list[tuple[Tensor, Tensor]]] = []
    room = 0
    for pair in pairs:
        if (room := room - pair[0].nbytes) < 0 or not batches:
            batches.append([])
            room = BATCH_BYTES - pair[0].nbytes
        batches[-1].append(pair)
    return [torch.ne(*map(_joined, zip(*batch, strict=True))).any() for batch in batches]


def first_flagged(flags: list[tuple[Weight, Tensor]]) -> Weight | None:
    """Reads all flags with one wait for the device."""
    values = torch.stack([flag for _, flag in flags]).tolist() if flags else []
    return next((weight for (weight, _), value in zip(flags, values, strict=True) if value), None)


def differs(first: Tensor, second: Tensor) -> Tensor:
    return (first != second) & ~(first.isnan() & second.isnan())


def _joined(tensors: Sequence[Tensor]) -> Tensor:
    flats = [as_bytes(tensor.detach().resolve_conj().contiguous()) for tensor in tensors]
    return torch.cat(flats) if len(flats) > 1 else flats[0]
