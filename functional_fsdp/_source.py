"""Where the handles of one weight, or of one cast of it, get their data."""

import zlib

import torch
from torch import Tensor

from ._route import Weight
from ._supply import Supply
from ._views import View


class Source:
    """The gathered weight, until the call writes to it. From then on it is a copy that belongs to this rank."""

    __slots__ = ("cast", "copy", "is_read_only", "is_weight", "original", "supply", "weight")

    def __init__(self, supply: Supply, weight: Weight, is_weight: bool = True) -> None:
        self.supply, self.weight, self.is_weight = supply, weight, is_weight
        self.is_read_only = False
        self.copy: Tensor | None = None
        self.cast: tuple[Source, View, Tensor] | None = None  # Of what, and to which dtype and strides.
        self.original: Tensor | None = None  # The copy was only exposed, and had these values.

    def read(self) -> Tensor:
        if self.copy is not None:
            return self._own_copy()
        if self.cast is None:
            return self.supply.fetch(self.weight)
        source, view, meta = self.cast
        return laid_out(view.of(source.read()), meta)

    def write(self) -> Tensor:
        if self.is_read_only:
            raise RuntimeError(
                f"the call changed the dtype of {self.weight.leaf.name}, and then wrote to it. "
                "Give it that dtype from the start, with a function for shard(..., compute_dtype=...)."
            )
        if self.is_weight and self.copy is None and not self.supply.running:
            raise RuntimeError(
                f"{self.weight.leaf.name} was written to after its call ended, in a backward pass or through a handle "
                "that was kept. The write would be lost: change the Params instead, or write inside the call."
            )
        self.original = None
        return self._own_copy()

    def expose(self) -> Tensor:
        """For NumPy and others that can write unseen. Whether they did is found out at the end of the call."""
        if self.copy is None:
            with self.supply.home.entered():
                self.original = self.read()
        return self._own_copy()

    def lend(self) -> Tensor:
        """For a kernel that takes a pointer."""
        whole = self.read() if self.cast is None else self._own_copy()
        self.supply.lend(whole, self.weight if self.copy is None else None)
        return whole

    def casted(self, view: View, meta: Tensor) -> "Source":
        """A cast is a copy, so it reads through a source of its own, which later writes do not reach."""
        before, after = Source(self.supply, self.weight), Source(self.supply, self.weight, is_weight=False)
        before.cast, after.cast = self.cast, (before, view, meta)
        return after

    def is_lossless_cast_of(self, weight: "Source", view: View) -> bool:
        if self.cast is None or self.copy is not None or weight.copy is not None:
            return False
        before, seen, meta = self.cast
        if torch.promote_types(view.meta.dtype, meta.dtype) != meta.dtype or not seen.is_whole:
            return False
        if before.cast is not None:
            return before.is_lossless_cast_of(weight, view)
        return before.weight is weight.weight and before.supply is weight.supply

    def _own_copy(self) -> Tensor:
        if self.copy is None:
            with self.supply.home.entered():
                whole = self.read()
                with torch.inference_mode(False):
                    self.copy = laid_out(whole, self.cast[2] if self.cast else self.weight.meta)
        self.supply.home.give([self.copy])
        return self.copy


def laid_out(values: Tensor, like: Tensor) -> Tensor:
    return torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=values.device).copy_(values)


def digest(tensor: Tensor) -> int:
    return zlib.crc32(tensor.detach().reshape(-1).contiguous().view(torch.uint8).cpu().numpy().data)
