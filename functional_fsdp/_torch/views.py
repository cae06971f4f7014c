"""How to get from a whole weight to a view of it, worked out on meta tensors."""

import contextlib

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
_AS_IT_IS = contextlib.nullcontext()
Geometry = tuple[tuple[int, ...], tuple[int, ...], int]


def geometry_of(tensor: Tensor) -> Geometry:
    return tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset())


def on_own_storage(whole: Tensor) -> Tensor:
    """The same memory, for code that counts from the start of a storage, or tells tensors apart by theirs.

    The allocator does not know the new storage, so `record_stream` must be given the old one.
    """
    storage = whole.untyped_storage()
    if not whole.is_contiguous() or storage.nbytes() == whole.nbytes:
        return whole
    start = whole.storage_offset() * whole.element_size()
    with torch.inference_mode(False) if torch.is_inference_mode_enabled() else _AS_IT_IS:
        return whole.new_empty(0).set_(storage[start : start + whole.nbytes], 0, whole.shape, whole.stride())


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
        start = whole.storage_offset()  # The geometries count from the weight's start, and not from its storage's.
        for (shape, strides, offset), op, args in self.replays:
            size = whole.element_size()
            whole = op(whole.as_strided(shape, strides, start + offset), *args)
            start = start * size // whole.element_size()
        shape, strides, offset = self.geometry
        return whole.as_strided(shape, strides, start + offset)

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
