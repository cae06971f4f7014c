"""What the views of one tensor share. Those that cut across the ranks are views of a whole copy, its mirror."""

import weakref
from collections.abc import Callable

import torch
from torch import Tensor

from functional_fsdp import _torch

from .memory import DONATED, edits_of, generation_of, note_edit
from .sharding import Sharding


class Base:
    """The tensor that views were taken of."""

    __slots__ = ("_generation", "_mirror", "constant", "local", "sharding", "strides")

    def __init__(self, local: Tensor, sharding: Sharding, strides: tuple[int, ...], generation: int) -> None:
        self.local = local
        self.sharding = sharding
        self.strides = strides
        self._generation = generation
        self.constant: complex | None = None  # The value of every element, if it stems from unused gradients alone.
        self._mirror: Callable[[], Mirror | None] = lambda: None

    def mirror(self) -> "Mirror":
        """Collective. It always gathers, since one rank may still have a mirror that the others have freed."""
        mirror = self._mirror() or Mirror(self)
        self._mirror = weakref.ref(mirror)
        mirror.gather()
        return mirror

    def stamp(self) -> tuple[int, int]:
        if generation_of(self.local) != self._generation:
            raise RuntimeError(f"the tensor that this is a view of {DONATED}")
        return edits_of(self.local), _torch.version(self.local)


class Mirror:
    """It is gathered again after a write to the shards, and a write to it goes on to them."""

    __slots__ = ("__weakref__", "_base", "_stamp", "whole")

    def __init__(self, base: Base) -> None:
        self._base = base
        self._stamp = (-1, -1)
        with torch.inference_mode(False):
            self.whole = base.local.new_empty_strided(base.sharding.shape, base.strides)

    def gather(self) -> None:
        self._stamp = self._base.stamp()
        with torch.no_grad():
            self.whole.copy_(self._base.sharding.gather(self._base.local))

    def refresh(self) -> None:
        if self._stamp != self._base.stamp():
            self.gather()

    def write_back(self) -> None:
        base = self._base
        with torch.no_grad():
            base.local.copy_(base.sharding.part(self.whole))
        note_edit(base.local)
        self._stamp = base.stamp()
