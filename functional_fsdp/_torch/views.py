"""How to get from a whole weight to a view of it, worked out on meta tensors."""

import torch
from torch import Tensor

from .typedefs import Args, Kwargs, OpOverload

aten = torch.ops.aten
SAME = {
    aten.detach.default,
    aten.alias.default,
    aten.lift_fresh.default,
    aten._fw_primal.default,
    aten._make_dual.default,
}
Geometry = tuple[tuple[int, ...], tuple[int, ...], int]


def geometry_of(tensor: Tensor) -> Geometry:
    return tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset())


class View:
    """Most views only change the strides. The few that reinterpret the elements are replayed."""

    __slots__ = ("_transposed", "geometry", "has_lazy_bits", "is_whole", "meta", "replays")

    def __init__(self, meta: Tensor, replays: tuple[tuple[Geometry, OpOverload, Args], ...] | None = None) -> None:
        self.meta = meta
        self.replays = replays or ()
        self.is_whole = replays is None  # It is the weight itself, and no view.
        self.geometry = geometry_of(meta)
        self.has_lazy_bits = meta.is_conj() or meta.is_neg()
        self._transposed: View | None = None

    def of(self, whole: Tensor) -> Tensor:
        if self.is_whole:
            return whole
        for geometry, op, args in self.replays:
            whole = op(whole.as_strided(*geometry), *args)
        return whole.as_strided(*self.geometry)

    def then(self, op: OpOverload, args: Args, kwargs: Kwargs) -> "View | list[View]":
        if op is aten.t.default:  # Every linear layer does this, twice a step.
            if self._transposed is None:
                self._transposed = View(self.meta.t(), self.replays)
            return self._transposed
        if op in SAME:
            return self
        result = op(self.meta, *args, **kwargs)
        if not isinstance(result, Tensor):
            return [View(meta, self.replays) for meta in result]
        if _kind(result) == _kind(self.meta):
            return View(result, self.replays)
        return View(result, (*self.replays, (self.geometry, op, args)))


def _kind(tensor: Tensor) -> tuple[torch.dtype, bool, bool]:
    return tensor.dtype, tensor.is_conj(), tensor.is_neg()
