"""Whole gradients that a rank sums over its micro-batches, so that they are reduced once."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from functional_fsdp import _internals
from functional_fsdp._wire import Route, Weight
from functional_fsdp.transforms._variables import Variables

BATCH_BYTES = 2**24  # Small gradients travel together, up to this size.


class Hoard:
    def __init__(self) -> None:
        self._sums: dict[int, Tensor] = {}  # By the leaf's place among the variables.

    def takers(self, variables: Variables) -> dict[int, Callable[[Tensor], None]]:
        return {id(variables.leaves[place]): functools.partial(self._take, place) for place in variables.weights}

    def reduce(self, variables: Variables) -> list[Tensor | None]:
        """This rank's part of each mean over ranks, or None where no rank had a gradient. Collective."""
        means: dict[int, Tensor] = {}
        for world in dict.fromkeys(world for world, _ in variables.weights.values()):
            mine = {"held": sum(1 << place for place in self._sums)}
            anywhere = world.engine.meet("the one reduction of accumulate", mine)["held"]
            batches: list[list[Weight]] = []
            room = 0
            for place, (owner, leaf) in variables.weights.items():
                if owner is world and anywhere >> place & 1:
                    meta = torch.empty(leaf.shape, dtype=wide(variables.leaves[place].dtype), device="meta")
                    if meta.nbytes >= room:
                        batches.append([])
                        room = BATCH_BYTES
                    batches[-1].append(Weight(place, 0, leaf, meta, meta.dtype))
                    room -= meta.nbytes
            with _internals.plain_mode():
                for batch in batches:
                    sums = {w.index: self._sums.pop(w.index).to(w.stored) for w in batch if w.index in self._sums}
                    means |= Route(batch, world.transport, world.device).start_reduce(sums)()
        return [means.get(place) for place in range(len(variables.leaves))]

    def _take(self, place: int, grad: Tensor) -> None:
        with _internals.plain_mode():
            if place in self._sums:
                self._sums[place].add_(grad)
            else:
                self._sums[place] = grad.to_dense().to(wide(grad.dtype), copy=True)


def wide(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)
