"""A tensor whose shape is known and whose values are fetched on demand. Sources and exports are made of these."""

import abc
import functools
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from .._layout import Leaf
from .._world import World


class Stored(abc.ABC):
    """`rows` is a range of the first dimension, or None for the whole tensor."""

    def __init__(self, shape: tuple[int, ...], dtype: torch.dtype) -> None:
        self.shape, self.dtype = shape, dtype

    @abc.abstractmethod
    def read(self, rows: slice | None = None) -> Tensor:
        """The result may share memory with the source."""

    def read_into(self, out: Tensor, rows: slice | None = None) -> Tensor:
        return out.copy_(self.read(rows))

    def shard(self, leaf: Leaf, world: World, dtype: torch.dtype, out: Tensor | None = None) -> Tensor:
        """This rank's part, in memory of its own or in `out`."""
        if out is None:
            out = torch.empty(leaf.local_shape(world.rank, world.ranks), dtype=dtype, device=world.device)
        return (
            self.read_into(out, leaf.rows(world.rank, world.ranks) if leaf.is_split else None) if out.numel() else out
        )

    @functools.cached_property
    def meta(self) -> Tensor:
        return torch.empty(self.shape, dtype=self.dtype, device="meta")


class InMemory(Stored):
    def __init__(self, tensor: Tensor) -> None:
        super().__init__(tuple(tensor.shape), tensor.dtype)
        self.tensor = tensor

    def read(self, rows: slice | None = None) -> Tensor:
        return self.tensor.detach() if rows is None else self.tensor.detach()[rows]


class Computed(Stored):
    def __init__(self, like: Tensor, compute: Callable[[], Tensor]) -> None:
        super().__init__(tuple(like.shape), like.dtype)
        self._compute = compute

    def read(self, rows: slice | None = None) -> Tensor:
        return self._compute() if rows is None else self._compute()[rows]


def computed_together(likes: Mapping[str, Tensor], compute: Callable[[], Mapping[str, Tensor]]) -> dict[str, Stored]:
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
