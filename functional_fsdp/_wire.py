"""Gathers a unit's weights and averages its gradients: small ones packed into one message, large ones in place."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from . import _internals
from ._layout import Leaf
from ._transport import Parcel, Transport


@dataclasses.dataclass(frozen=True, eq=False)
class Weight:
    """A weight as a call sees it."""

    index: int
    unit: int
    leaf: Leaf
    meta: Tensor  # The whole weight's shape, strides and compute dtype.
    stored: torch.dtype


class Message:
    """Weights that travel together, as a table with a row for each rank and a run of columns for each weight."""

    def __init__(self, weights: list[Weight], rank: int, ranks: int) -> None:
        self.weights, self.rank, self.ranks = weights, rank, ranks
        self.dtype, self.stored = weights[0].meta.dtype, weights[0].stored
        self.widths = [math.prod(weight.leaf.local_shape(0, ranks)) for weight in weights]
        self.width = sum(self.widths)
        self.parts = []  # The shape, strides and column of this rank's part of each weight.
        column = 0
        for weight, width in zip(weights, self.widths, strict=True):
            shape = weight.leaf.local_shape(rank, ranks)
            self.parts.append((shape, _dense_strides(shape), column if math.prod(shape) else 0))
            column += width
        self.wholes = [(w.leaf.shape, _dense_strides(w.leaf.shape), w.meta.is_contiguous()) for w in weights]

    def pack_shards(self, shards: Sequence[Tensor], device: torch.device) -> Tensor:
        table = torch.empty((self.ranks, self.width), dtype=self.dtype, device=device)
        _internals.foreach_copy(self._mine(table, self.rank * self.width), [shards[w.index] for w in self.weights])
        return table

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

    def pack_gradients(self, grads: Mapping[int, Tensor], device: torch.device) -> Parcel:
        wholes = [self._dense(weight, grads.get(weight.index), device) for weight in self.weights]
        leaf = self.weights[0].leaf
        if len(wholes) == 1 and leaf.is_split:
            return Parcel(wholes[0].reshape(-1).contiguous(), self._sizes, self.stored)
        columns = [self._by_rank(whole, width) for whole, width in zip(wholes, self.widths, strict=True)]
        return Parcel(torch.cat(columns, dim=1).view(-1), [self.width] * self.ranks, self.stored)

    def unpack_gradients(self, mean: Tensor) -> dict[int, Tensor]:
        parts = self._mine(mean, 0)
        return {weight.index: part for weight, part in zip(self.weights, parts, strict=True)}

    @functools.cached_property
    def _sizes(self) -> list[int]:
        return [math.prod(self.weights[0].leaf.local_shape(rank, self.ranks)) for rank in range(self.ranks)]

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


class Route:
    """The messages for some weights. It depends on sizes alone, so all ranks choose the same."""

    def __init__(self, weights: Sequence[Weight], transport: Transport, device: torch.device) -> None:
        self.transport, self.device = transport, device
        self.nbytes = sum(weight.meta.nbytes for weight in weights)
        groups: dict[object, list[Weight]] = {}
        for weight in weights:
            is_large = weight.meta.nbytes >= transport.direct_bytes
            groups.setdefault(weight.index if is_large else (weight.meta.dtype, weight.stored), []).append(weight)
        self.messages = [Message(group, transport.rank, transport.ranks) for group in groups.values()]

    def start_gather(self, shards: Sequence[Tensor]) -> Callable[[], dict[int, Tensor]]:
        tables = [message.pack_shards(shards, self.device) for message in self.messages]
        wait = self.transport.start_gather(tables)

        def finish() -> dict[int, Tensor]:
            wait()
            unpacked = map(Message.unpack_weights, self.messages, tables)
            return {index: whole for weights in unpacked for index, whole in weights.items()}

        return finish

    def start_reduce(self, grads: Mapping[int, Tensor]) -> Callable[[], dict[int, Tensor]]:
        """A weight without a gradient on this rank counts as zero."""
        means = self.transport.start_average([message.pack_gradients(grads, self.device) for message in self.messages])

        def finish() -> dict[int, Tensor]:
            unpacked = map(Message.unpack_gradients, self.messages, means())
            return {index: part for parts in unpacked for index, part in parts.items()}

        return finish


def _dense_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(max(size, 1) for size in shape[dim + 1 :]) for dim in range(len(shape)))


def _restride(whole: Tensor, like: Tensor) -> Tensor:
    return torch.empty_strided(like.shape, like.stride(), dtype=whole.dtype, device=whole.device).copy_(whole)
