"""Moves flat tensors between ranks. This is the only place where gloo and NCCL differ."""

import abc
import contextlib
import dataclasses
import datetime
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from . import _internals
from ._watch import Watch


@dataclasses.dataclass
class Parcel:
    """One message of gradients: `sizes[r]` consecutive elements of `flat` belong to rank r."""

    flat: Tensor
    sizes: list[int]
    dtype: torch.dtype  # Of the average.


class Transport(abc.ABC):
    """A `start_` method allocates all that it needs before it sends, so that running out of memory sends nothing."""

    direct_bytes: int  # A weight of this size travels alone and is not copied. Smaller ones are packed.

    def __init__(self, backend: Any, rank: int, ranks: int, watch: Watch) -> None:
        self.backend, self.rank, self.ranks, self.watch = backend, rank, ranks, watch
        self.bytes_sent = 0

    @abc.abstractmethod
    def start_gather(self, tables: Sequence[Tensor]) -> Callable[[], None]:
        """Fills row r of each table from rank r, in place."""

    @abc.abstractmethod
    def start_average(self, parcels: Sequence[Parcel]) -> Callable[[], list[Tensor]]:
        """The mean over ranks of this rank's part of each parcel."""

    @abc.abstractmethod
    def disconnect(self) -> None:
        """Makes every operation that is waiting fail. Called from another thread."""

    def sum(self, tensor: Tensor) -> None:
        if self.ranks > 1:
            with self.watch:
                self.backend.allreduce([tensor]).wait()

    def broadcast(self, tensor: Tensor, source: int = 0) -> None:
        if self.ranks > 1 and tensor.numel():
            with self.watch:
                self.backend.broadcast(_bytes(tensor), source).wait()

    def exchange(self, sent: Tensor, sent_sizes: list[int], received_sizes: list[int]) -> Tensor:
        """An all-to-all of bytes."""
        received = sent.new_empty(sum(received_sizes))
        self.bytes_sent += len(sent) - sent_sizes[self.rank]
        with self.watch:
            self.backend.alltoall_base(received, sent, received_sizes, sent_sizes).wait()
        return received

    def _wait(self, works: list[Any]) -> None:
        with self.watch:
            for work in works:
                work.wait()


class PointToPoint(Transport):
    """For gloo, whose collectives copy through buffers of their own. With one rank it sends nothing."""

    direct_bytes = 2**20

    def start_gather(self, tables: Sequence[Tensor]) -> Callable[[], None]:
        rows = [table.view(torch.uint8).unbind() for table in tables if table.numel()]
        works = self._post([(row[self.rank], peer, row[peer], peer) for row in rows for peer in self._peers])
        return functools.partial(self._wait, works)

    def start_average(self, parcels: Sequence[Parcel]) -> Callable[[], list[Tensor]]:
        swaps, terms = [], []
        for parcel in parcels:
            parts = list(parcel.flat.split_with_sizes(parcel.sizes))
            for peer in self._peers:
                received = torch.empty_like(parts[self.rank])
                swaps.append((_bytes(parts[peer]), peer, _bytes(received), peer))
                parts[peer] = received
            terms.append(parts)
        works = self._post(swaps)

        def finish() -> list[Tensor]:
            self._wait(works)
            return [self._mean(parts, parcel.dtype) for parts, parcel in zip(terms, parcels, strict=True)]

        return finish

    def swap(self, sent: Tensor | None, to: int, received: Tensor | None, source: int) -> None:
        self._wait(self._post([(sent, to, received, source)]))

    def disconnect(self) -> None:
        # gloo has no abort, but a timeout closes all of a group's connections.
        for peer in self._peers:
            with contextlib.suppress(RuntimeError):
                self.backend.recv([torch.empty(1, device="cpu")], peer, 1).wait(datetime.timedelta(milliseconds=1))

    @functools.cached_property
    def _peers(self) -> list[int]:
        return [(self.rank + step) % self.ranks for step in range(1, self.ranks)]

    def _post(self, swaps: Sequence[tuple[Tensor | None, int, Tensor | None, int]]) -> list[Any]:
        works = []
        with self.watch:
            for sent, to, received, source in swaps:
                if sent is not None and (size := sent.numel()):
                    works.append(self.backend.send([sent], to, 0))
                    self.bytes_sent += size
                if received is not None and received.numel():
                    works.append(self.backend.recv([received], source, 0))
        return works

    def _mean(self, parts: list[Tensor], dtype: torch.dtype) -> Tensor:
        """Adds in rank order, so that a replicated scalar gets the same bits everywhere."""
        if self.ranks == 1:
            return parts[0].to(dtype, copy=True)
        first = int(self.rank == 0)  # One of the first two terms is a buffer of ours, and can hold the sum.
        total = parts.pop(first).to(_wide(dtype))
        for part in parts:
            total.add_(part)
        return total.div_(self.ranks).to(dtype)


class Collectives(Transport):
    """For NCCL: one launch per unit, on one communicator."""

    direct_bytes = 2**24

    def __init__(self, backend: Any, rank: int, ranks: int, watch: Watch, reduce_scatter: bool) -> None:
        super().__init__(backend, rank, ranks, watch)
        self.reduce_scatter = reduce_scatter

    def start_gather(self, tables: Sequence[Tensor]) -> Callable[[], None]:
        rows = [table.view(torch.uint8) for table in tables if table.numel()]
        gather = functools.partial(functools.partial, _internals.all_gather_into, self.backend)
        works = self._launch([gather(table.view(-1), table[self.rank]) for table in rows])
        self.bytes_sent += sum(table.shape[1] for table in rows) * (self.ranks - 1)
        return functools.partial(self._wait, works)

    def start_average(self, parcels: Sequence[Parcel]) -> Callable[[], list[Tensor]]:
        prepared = list(map(self._scatter_sum if self.reduce_scatter else self._all_to_all, parcels))
        works = self._launch([launch for (launch, _), p in zip(prepared, parcels, strict=True) if p.flat.numel()])

        def finish() -> list[Tensor]:
            self._wait(works)
            return [mean() for _, mean in prepared]

        return finish

    def disconnect(self) -> None:
        self.backend.abort()

    def _all_to_all(self, parcel: Parcel) -> tuple[Callable[[], Any], Callable[[], Tensor]]:
        mine, size = parcel.sizes[self.rank], parcel.flat.element_size()
        received = parcel.flat.new_empty((self.ranks, mine))
        sizes = [mine * size] * self.ranks, [count * size for count in parcel.sizes]
        self.bytes_sent += (parcel.flat.numel() - mine) * size
        launch = functools.partial(self.backend.alltoall_base, _bytes(received), _bytes(parcel.flat), *sizes)
        return launch, lambda: received.mean(0, dtype=_wide(parcel.dtype)).to(parcel.dtype)

    def _scatter_sum(self, parcel: Parcel) -> tuple[Callable[[], Any], Callable[[], Tensor]]:
        width, sent = parcel.sizes[0], parcel.flat.to(_wide(parcel.dtype))
        if padding := width * self.ranks - len(sent):
            sent = torch.nn.functional.pad(sent, (0, padding))
        total = sent.new_empty(width)
        self.bytes_sent += total.nbytes * (self.ranks - 1)
        launch = functools.partial(_internals.reduce_scatter_into, self.backend, _real(total), _real(sent))
        return launch, lambda: total[: parcel.sizes[self.rank]].div_(self.ranks).to(parcel.dtype)

    def _launch(self, launches: list[Callable[[], Any]]) -> list[Any]:
        with self.watch:
            return _internals.launch_together(self.backend, launches) if launches else []


def _wide(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def _bytes(tensor: Tensor) -> Tensor:
    """gloo lacks several dtypes, and both backends move bytes."""
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def _real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor).view(-1) if tensor.is_complex() else tensor
