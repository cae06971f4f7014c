"""Moves flat tensors among one group of ranks. gloo and NCCL each get the collectives that suit them."""

import abc
import contextlib
import dataclasses
import datetime
import functools
from collections.abc import Callable, Sequence
from typing import cast

import torch
from torch import Tensor
from torch.distributed import Work

from functional_fsdp import _torch

from .watchdog import Watchdog

Wait = Callable[[], None]
_NATIVE = frozenset({torch.float32, torch.bfloat16, torch.float16})  # Every backend gathers these as they are.


@dataclasses.dataclass(slots=True)
class GradBucket:
    """One message of gradients: `sizes[r]` consecutive elements of `flat` belong to rank r."""

    flat: Tensor
    sizes: list[int]
    dtype: torch.dtype  # Of the average: float32 at least.
    is_exact: bool = False  # It has a value that every rank gets, so all must add in the same order.
    is_in_table_order: bool = False  # The ranks' parts follow each other as their rows do in a table to gather.


class Transport(abc.ABC):
    """Collectives on one process group. A `start_` method returns a function that waits for the result.

    It allocates all that it needs before it sends, so that running out of memory sends nothing.
    """

    direct_bytes: int  # A weight of this size travels alone and is not copied. Smaller ones are packed.

    def __init__(self, backend: _torch.Backend | None, rank: int, hosts: Sequence[int], watchdog: Watchdog) -> None:
        """`hosts` has a number for each rank of the group. A group of one has no backend, and sends nothing."""
        self.backend = cast(_torch.Backend, backend)
        self.rank = rank
        self.ranks = len(hosts)
        self.watchdog = watchdog
        self._peers = [(rank + step) % self.ranks for step in range(1, self.ranks)]
        self._remote = [peer for peer in self._peers if hosts[peer] != hosts[rank]]
        self._ring_leaves_host = hosts[(rank + 1) % self.ranks] != hosts[rank]
        self.spans_hosts = bool(self._remote)

    @abc.abstractmethod
    def start_gather(self, tables: Sequence[Tensor]) -> Wait:
        """Fills row r of each table from rank r, in place."""

    @abc.abstractmethod
    def start_average(self, buckets: Sequence[GradBucket]) -> Callable[[], list[Tensor]]:
        """The mean over ranks of this rank's part of each bucket."""

    def start_sum(self, tensors: Sequence[Tensor]) -> Wait:
        """In place. All ranks get the same bits."""
        tensors = [_real(tensor) for tensor in tensors if tensor.numel() and self.ranks > 1]
        self._count_ring(2 * sum(tensor.nbytes for tensor in tensors) // self.ranks)
        with self.watchdog:
            return functools.partial(self._wait, [self.backend.allreduce([tensor]) for tensor in tensors])

    def sum(self, tensor: Tensor) -> None:
        self.start_sum([tensor])()

    def broadcast(self, tensor: Tensor, source: int = 0) -> None:
        if self.ranks > 1 and tensor.numel():
            with self.watchdog:
                work = self.backend.broadcast(as_bytes(tensor), source)
            self._wait([work])

    def exchange(
        self, sent: Tensor, sent_sizes: list[int], received_sizes: list[int], out: Tensor | None = None
    ) -> Tensor:
        """An all-to-all of bytes. It returns them, in `out` if it can."""
        if self.ranks == 1:
            return sent.clone()
        received = sent.new_empty(sum(received_sizes)) if out is None else out
        self._count(sent_sizes, 1)
        with self.watchdog:
            work = self.backend.alltoall_base(received, sent, received_sizes, sent_sizes)
        self._wait([work])
        return received

    def _wait(self, works: list[Work]) -> None:
        with self.watchdog:
            for work in works:
                work.wait()

    def _count(self, sizes: Sequence[int], itemsize: int) -> None:
        counters = self.watchdog.counters
        counters.bytes_sent += (sum(sizes) - sizes[self.rank]) * itemsize
        if self._remote:
            counters.bytes_between_hosts += sum(sizes[peer] for peer in self._remote) * itemsize

    def _count_ring(self, part: int) -> None:
        """A backend's collective is counted as a ring in rank order, whichever route it takes."""
        self.watchdog.counters.bytes_sent += part * (self.ranks - 1)
        self.watchdog.counters.bytes_between_hosts += part * (self.ranks - 1) * self._ring_leaves_host


class PointToPoint(Transport):
    """For gloo, whose collectives copy through buffers of their own. With one rank it sends nothing."""

    direct_bytes = 2**20

    def __init__(self, backend: _torch.Backend | None, rank: int, hosts: Sequence[int], watchdog: Watchdog) -> None:
        super().__init__(backend, rank, hosts, watchdog)
        self._probes: list[Work] = []

    def start_gather(self, tables: Sequence[Tensor]) -> Wait:
        swaps = []
        for table in tables:
            rows = table.unbind()
            for peer in self._peers:
                swaps.append((rows[self.rank], peer, rows[peer], peer))
            self._count([table.nbytes // self.ranks] * self.ranks, 1)
        return functools.partial(self._wait, self.post(swaps))

    def start_average(self, buckets: Sequence[GradBucket]) -> Callable[[], list[Tensor]]:
        swaps = []
        terms = []
        for bucket in buckets:
            parts = list(bucket.flat.split_with_sizes(bucket.sizes))
            for peer in self._peers:
                received = torch.empty_like(parts[self.rank])
                swaps.append((parts[peer], peer, received, peer))
                parts[peer] = received
            terms.append((parts, bucket.dtype))
            self._count(bucket.sizes, bucket.flat.element_size())
        works = self.post(swaps)

        def finish() -> list[Tensor]:
            self._wait(works)
            works.clear()  # They hold the buffers, each of which can go as soon as it has been added.
            return [self._mean(*term) for term in terms]

        return finish

    def swap(self, sent: Tensor | None, to: int, received: Tensor | None, source: int) -> None:
        self._wait(self.post([(sent, to, received, source)]))

    def post(self, swaps: Sequence[tuple[Tensor | None, int, Tensor | None, int]]) -> list[Work]:
        works = []
        with self.watchdog:
            for sent, to, received, source in swaps:
                if received is not None and received.numel():
                    works.append(self.backend.recv([received], source, 0))
                if sent is not None and sent.numel():
                    works.append(self.backend.send([sent], to, 0))
        return works

    def disconnect(self, peers: Sequence[int] | None = None) -> None:
        """Makes every operation that is waiting fail. gloo has no abort, but a timeout closes all its connections."""
        for peer in self._peers if peers is None else peers:
            with contextlib.suppress(RuntimeError):
                self.backend.recv([torch.empty(1, device="cpu")], peer, 1).wait(datetime.timedelta(milliseconds=1))

    def has_hung_up(self, peer: int) -> bool:
        """A receive from a closed connection fails at once. Nothing is ever sent with this tag."""
        try:
            self._probes.append(self.backend.recv([torch.empty(1, device="cpu")], peer, 2))
        except RuntimeError:
            return True
        return False

    def _mean(self, parts: list[Tensor], dtype: torch.dtype) -> Tensor:
        """Adds in rank order, so that a replicated scalar gets the same bits everywhere."""
        if self.ranks == 1:
            return parts[0].to(dtype, copy=True)
        first = int(self.rank == 0)  # One of the first two terms is a buffer of ours, and can hold the sum.
        total = parts.pop(first)
        if total.dtype is not dtype:
            total = total.to(dtype)
        while parts:
            total.add_(parts.pop(0))
        return total.div_(self.ranks)


class Collectives(Transport):
    """For NCCL."""

    most_peers = 8  # For an all-to-all between hosts, which needs a connection to each.

    def __init__(self, backend: _torch.Backend | None, rank: int, hosts: Sequence[int], watchdog: Watchdog) -> None:
        super().__init__(backend, rank, hosts, watchdog)
        self.direct_bytes = 2**26 if self.spans_hosts else 2**24  # A slower link has more latency to spread.
        # All ranks must choose alike, so this looks at every host, and not only at this rank's own.
        self._is_near = not self.spans_hosts or len(set(hosts)) == self.ranks <= self.most_peers

    def start_gather(self, tables: Sequence[Tensor]) -> Wait:
        launches: list[Callable[[], Work]] = []
        nbytes = 0
        for table in tables:
            if table.numel():
                rows = table if table.dtype in _NATIVE else table.view(torch.uint8)
                launches.append(functools.partial(_torch.all_gather_into, self.backend, rows.view(-1), rows[self.rank]))
                nbytes += table.nbytes
        works = self._launch(launches)
        self._count_ring(nbytes // self.ranks)
        return functools.partial(self._wait, works)

    def start_average(self, buckets: Sequence[GradBucket]) -> Callable[[], list[Tensor]]:
        # One launch holds one kind of collective.
        prepare = self._all_to_all if any(map(self._suits_all_to_all, buckets)) else self._scatter_sum
        launches = []
        means = []
        for bucket in buckets:
            launch, mean = prepare(bucket)
            means.append(mean)
            if bucket.flat.numel():
                launches.append(launch)
        works = self._launch(launches)  # Only these hold what is sent, and NCCL's let go of it at the wait.

        def finish() -> list[Tensor]:
            self._wait(works)
            return [means.pop(0)() for _ in range(len(means))]

        return finish

    def connect(self, device: torch.device) -> None:
        """NCCL allocates an algorithm's buffers at its first use, which could be at the peak of a backward pass.

        It chooses the algorithm by the size of the message.
        """
        counters = dataclasses.replace(self.watchdog.counters)
        with _torch.plain_mode():
            for nbytes in (2**10, 2**17, 2**24):
                width = -(-nbytes // (4 * self.ranks))
                table = torch.zeros((self.ranks, width), dtype=torch.float32, device=device)
                self.start_gather([table])()
                self.start_average([GradBucket(table.view(-1), [width] * self.ranks, table.dtype)])()
                self.sum(table)
            row = torch.zeros(self.ranks, dtype=torch.uint8, device=device)
            self.broadcast(row)
            if self._is_near:
                self.exchange(row, [1] * self.ranks, [1] * self.ranks)
        self.watchdog.counters = counters

    def _wait(self, works: list[Work]) -> None:
        super()._wait(works)
        if works:
            self.watchdog.stalls.mark()

    def _suits_all_to_all(self, bucket: GradBucket) -> bool:
        """It sends narrow gradients as they are. A reduce-scatter must widen them, but needs no buffer to receive."""
        return bucket.is_exact or (self._is_near and bucket.flat.dtype != bucket.dtype)

    def _all_to_all(self, bucket: GradBucket) -> tuple[Callable[[], Work], Callable[[], Tensor]]:
        mine = bucket.sizes[self.rank]
        size = bucket.flat.element_size()
        received = bucket.flat.new_empty((self.ranks, mine))
        sizes = [mine * size] * self.ranks, [count * size for count in bucket.sizes]
        self._count(bucket.sizes, size)
        launch = functools.partial(self.backend.alltoall_base, as_bytes(received), as_bytes(bucket.flat), *sizes)
        return launch, functools.partial(received.mean, 0, dtype=bucket.dtype)

    def _scatter_sum(self, bucket: GradBucket) -> tuple[Callable[[], Work], Callable[[], Tensor]]:
        width = bucket.sizes[0]
        mine = bucket.sizes[self.rank]
        sent = bucket.flat if bucket.flat.dtype is bucket.dtype else bucket.flat.to(bucket.dtype)
        if padding := width * self.ranks - sent.numel():
            sent = torch.nn.functional.pad(sent, (0, padding))
        total = sent.new_empty(width)
        self._count_ring(total.nbytes)
        launch = functools.partial(_torch.reduce_scatter_into, self.backend, _real(total), _real(sent))
        return launch, functools.partial((total if mine == width else total[:mine]).div_, self.ranks)

    def _launch(self, launches: list[Callable[[], Work]]) -> list[Work]:
        with self.watchdog:
            return _torch.launch_together(self.backend, launches) if launches else []


def as_bytes(tensor: Tensor) -> Tensor:
    """gloo's collectives lack several dtypes, and both backends move bytes."""
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def _real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor).view(-1) if tensor.is_complex() else tensor
