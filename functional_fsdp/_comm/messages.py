"""Gathers a unit's weights and averages its gradients: small ones packed into one message, large ones in place."""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from functional_fsdp import _torch
from functional_fsdp._layout.leaves import Leaf
from functional_fsdp._schedule.pending import Stages
from functional_fsdp._torch.dtypes import wide

from .topology import Topology
from .transport import GradBucket


@dataclasses.dataclass(frozen=True, eq=False)
class Weight:
    """A weight as a call sees it."""

    index: int
    unit: int
    leaf: Leaf  # Under tensor parallelism, this rank's slice.
    meta: Tensor  # The whole weight's shape, strides and compute dtype.
    stored: torch.dtype

    @functools.cached_property
    def is_rounded(self) -> bool:
        """Whether the compute dtype cannot hold what is stored."""
        return self.meta.dtype != self.stored and self.meta.dtype.itemsize <= self.stored.itemsize


class Message:
    """Weights that travel together, as a table with a row for each rank and a run of columns for each weight."""

    def __init__(self, weights: list[Weight], rank: int, ranks: int) -> None:
        self.weights = weights
        self.rank = rank
        self.ranks = ranks
        self.dtype = weights[0].meta.dtype
        self.stored = weights[0].stored
        self.widths = [math.prod(weight.leaf.local_shape(0, ranks)) for weight in weights]
        self.width = sum(self.widths)
        self.has_scalar = not all(weight.leaf.is_row_sharded for weight in weights)
        self.parts = []  # The shape, strides and column of this rank's part of each weight.
        column = 0
        for weight, width in zip(weights, self.widths, strict=True):
            shape = weight.leaf.local_shape(rank, ranks)
            self.parts.append((shape, _dense_strides(shape), column if math.prod(shape) else 0))
            column += width
        self.wholes = [(w.leaf.shape, _dense_strides(w.leaf.shape), w.meta.is_contiguous()) for w in weights]

    def pack_shards(self, shards: Mapping[int, Tensor] | Sequence[Tensor], table: Tensor, row: int) -> None:
        _torch.foreach_copy(self._mine(table, row * self.width), [shards[w.index] for w in self.weights])

    def unpack_weights(self, table: Tensor) -> dict[int, Tensor]:
        tables = [table]
        if len(self.weights) > 1:
            tables = [table.new_empty((self.ranks, width)) for width in self.widths]
            torch.split_with_sizes_copy(table, self.widths, dim=1, out=tables)
        weights = {}
        for weight, flat, (shape, strides, is_dense) in zip(self.weights, tables, self.wholes, strict=True):
            whole = flat.as_strided(shape, strides)
            weights[weight.index] = whole if is_dense else _restride(whole, weight.meta)
        return weights

    def pack_gradients(self, grads: Mapping[int, Tensor], device: torch.device) -> GradBucket:
        wholes = [self._dense(weight, grads.get(weight.index), device) for weight in self.weights]
        leaf = self.weights[0].leaf
        if len(wholes) == 1 and leaf.is_row_sharded:
            return GradBucket(wholes[0].reshape(-1).contiguous(), self._sizes, wide(self.stored))
        columns = [self._by_rank(whole, width) for whole, width in zip(wholes, self.widths, strict=True)]
        return GradBucket(
            torch.cat(columns, dim=1).view(-1), [self.width] * self.ranks, wide(self.stored), self.has_scalar
        )

    def unpack_gradients(self, mean: Tensor) -> dict[int, Tensor]:
        parts = self._mine(mean, 0)
        return {weight.index: part for weight, part in zip(self.weights, parts, strict=True)}

    @functools.cached_property
    def _sizes(self) -> list[int]:
        full, rest = divmod(self.weights[0].leaf.numel, self.width or 1)
        return ([self.width] * full + [rest] + [0] * self.ranks)[: self.ranks]

    def _mine(self, flat: Tensor, start: int) -> list[Tensor]:
        return [flat.as_strided(shape, strides, start + column) for shape, strides, column in self.parts]

    def _dense(self, weight: Weight, grad: Tensor | None, device: torch.device) -> Tensor:
        if grad is None:
            return torch.zeros((), dtype=self.dtype, device=device).expand(weight.leaf.shape)
        return grad if grad.layout == torch.strided and not grad.is_complex() else grad.to_dense().resolve_conj()

    def _by_rank(self, whole: Tensor, width: int) -> Tensor:
        if whole.ndim == 0:
            return whole.expand(self.ranks, 1)
        if padding := self.ranks * width - whole.numel():
            whole = torch.nn.functional.pad(whole.reshape(-1), (0, padding))
        return whole.reshape(self.ranks, width)


class MessageLayout:
    """The messages for some weights. It depends on sizes alone, so all ranks choose the same."""

    def __init__(self, weights: Sequence[Weight], topology: Topology) -> None:
        self.topology = topology
        self._indices = [weight.index for weight in weights]
        groups: dict[object, list[Weight]] = {}
        for weight in weights:
            is_large = weight.meta.nbytes >= topology.direct_bytes
            groups.setdefault(weight.index if is_large else (weight.meta.dtype, weight.stored), []).append(weight)
        self.messages = [Message(group, topology.rank, topology.ranks) for group in groups.values()]

    def gather(self, shards: Mapping[int, Tensor] | Sequence[Tensor]) -> Stages[dict[int, Tensor]]:
        topology = self.topology
        messages = self.messages
        tables = [torch.empty((topology.ranks, m.width), dtype=m.dtype, device=topology.device) for m in messages]
        if topology.host_copier:
            uploaded = topology.host_copier.upload([shards[index] for index in self._indices])
            yield True
            shards = dict(zip(self._indices, uploaded(), strict=True))
            del uploaded
        for at, message in enumerate(messages):
            message.pack_shards(shards, tables[at], topology.row)
        del shards
        tables = yield from topology.gather(tables)
        weights: dict[int, Tensor] = {}
        for message, table in zip(messages, tables, strict=True):
            weights |= message.unpack_weights(table)
        return weights

    def average(self, grads: Mapping[int, Tensor], goes_on: bool) -> Stages[list[Tensor]]:
        """Over the ranks that hold the other rows. A weight without a gradient on this rank counts as zero."""
        buckets = [message.pack_gradients(grads, self.topology.device) for message in self.messages]
        return self.topology.average(buckets, goes_on)

    def deliver(self, means: list[Tensor], to_replicas: bool) -> Stages[dict[int, Tensor]]:
        """Takes the result of `average` on to the replicas if `to_replicas`, and to the host under offload."""
        topology = self.topology
        if to_replicas:
            yield from topology.average_replicas(means, goes_on=bool(topology.host_copier))
        means = [mean.to(message.stored) for message, mean in zip(self.messages, means, strict=True)]
        if topology.host_copier:
            downloaded = topology.host_copier.download(means)
            yield False
            means = downloaded()
        parts: dict[int, Tensor] = {}
        for message, mean in zip(self.messages, means, strict=True):
            parts |= message.unpack_gradients(mean)
        return parts

    def reduce(self, grads: Mapping[int, Tensor]) -> Stages[dict[int, Tensor]]:
        """This rank's part of each gradient's mean over all ranks."""
        to_replicas = self.topology.replicas.ranks > 1
        means = yield from self.average(grads, goes_on=to_replicas or bool(self.topology.host_copier))
        return (yield from self.deliver(means, to_replicas))


def _dense_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(max(size, 1) for size in shape[dim + 1 :]) for dim in range(len(shape)))


def _restride(whole: Tensor, like: Tensor) -> Tensor:
    return torch.empty_strided(like.shape, like.stride(), dtype=whole.dtype, device=whole.device).copy_(whole)
