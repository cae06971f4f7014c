"""A tensor whose shape is known and whose values are fetched on demand. Sources and exports are made of these."""

import abc
import functools
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from functional_fsdp._comm.world import World
from functional_fsdp._layout.grid import Block
from functional_fsdp._layout.leaves import Leaf


class DeferredTensor(abc.ABC):
    """A tensor in a file, in memory or yet to be computed.

    `rows` is a range of its first dimension, or None for all.
    """

    def __init__(self, shape: tuple[int, ...], dtype: torch.dtype) -> None:
        self.shape = shape
        self.dtype = dtype

    @abc.abstractmethod
    def read(self, rows: slice | None = None) -> Tensor:
        """The values of some rows. The result may share memory with the source."""

    def read_into(self, out: Tensor, rows: slice | None = None) -> Tensor:
        return out.copy_(self.read(rows))

    def read_block(self, out: Tensor, block: Block) -> Tensor:
        """Copies a range of each dimension into `out`."""
        rows = block[0] if block else None
        if out.shape[1:] == self.shape[1:] and out.is_contiguous():
            return self.read_into(out, rows)
        return out.copy_(self.read(rows)[:, *block[1:]])

    def shard(self, leaf: Leaf, world: World, dtype: torch.dtype, out: Tensor | None = None) -> Tensor:
        """This rank's part, in memory of its own or in `out`."""
        if out is None:
            out = torch.empty(world.place.local_shape(leaf), dtype=dtype, device=world.device)
        if not out.numel():
            return out
        return self.read_block(out, world.place.block(leaf)) if leaf.is_row_sharded else self.read_into(out)

    @functools.cached_property
    def meta(self) -> Tensor:
        return torch.empty(self.shape, dtype=self.dtype, device="meta")


class InMemory(DeferredTensor):
    """A tensor that exists already."""

    def __init__(self, tensor: Tensor) -> None:
        super().__init__(tuple(tensor.shape), tensor.dtype)
        self.tensor = tensor

    def read(self, rows: slice | None = None) -> Tensor:
        return self.tensor.detach() if rows is None else self.tensor.detach()[rows]


class Computed(DeferredTensor):
    """A tensor that is computed anew each time that it is read."""

    def __init__(self, like: Tensor, compute: Callable[[], Tensor]) -> None:
        super().__init__(tuple(like.shape), like.dtype)
        self._compute = compute

    def read(self, rows: slice | None = None) -> Tensor:
        return self._compute() if rows is None else self._compute()[rows]


class Refused(DeferredTensor):
    """Stands for an entry that cannot be a weight's values. It is an error only if the model needs that entry."""

    def __init__(self, reason: str) -> None:
        super().__init__((), torch.uint8)
        self.reason = reason

    def read(self, rows: slice | None = None) -> Tensor:
        raise ValueError(self.reason)


class Tiled(DeferredTensor):
    """A tensor that is made of others, each with the index of its first element.

    Only those that are needed are read.
    """

    def __init__(
        self, shape: tuple[int, ...], dtype: torch.dtype, tiles: Sequence[tuple[Sequence[int], DeferredTensor]]
    ):
        super().__init__(shape, dtype)
        self._tiles = tiles

    def read(self, rows: slice | None = None) -> Tensor:
        shape = self.shape if rows is None else (rows.stop - rows.start, *self.shape[1:])
        return self.read_into(torch.empty(shape, dtype=self.dtype, device="cpu"), rows)

    def read_into(self, out: Tensor, rows: slice | None = None) -> Tensor:
        whole = tuple(slice(0, size) for size in self.shape)
        return self.read_block(out, whole if rows is None else (rows, *whole[1:]))

    def read_block(self, out: Tensor, block: Block) -> Tensor:
        for corner, tile in self._tiles:
            ranges = zip(block, corner, tile.shape, strict=True)
            overlap = [
                slice(max(wanted.start, start), min(wanted.stop, start + size)) for wanted, start, size in ranges
            ]
            if all(span.start < span.stop for span in overlap):
                tile.read_block(out[_from(overlap, [wanted.start for wanted in block])], _from(overlap, corner))
        return out


def _from(block: Sequence[slice], corner: Sequence[int]) -> Block:
    """A block's ranges, counted from this corner."""
    return tuple(slice(span.start - at, span.stop - at) for span, at in zip(block, corner, strict=True))


def computed_together(
    likes: Mapping[str, Tensor], compute: Callable[[], Mapping[str, Tensor]]
) -> dict[str, DeferredTensor]:
    """The results of one computation. Each is held only until it is read, so read them one after another."""
    waiting: dict[str, Tensor] = {}

    def take(name: str) -> Tensor:
        if name not in waiting:
            waiting.update(compute())
        return waiting.pop(name)

    return {name: Computed(like, functools.partial(take, name)) for name, like in likes.items()}


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def dtype_named(name: str) -> torch.dtype:
    if not isinstance(dtype := vars(torch).get(name), torch.dtype):
        raise ValueError(f"{name!r} is not a dtype")
    return dtype
