"""A tensor for another library's code, which is read only if that code uses it."""

import torch
from torch import Tensor

from functional_fsdp import _torch
from functional_fsdp._torch.arguments import swapped
from functional_fsdp._torch.typedefs import Args, Func, Kwargs, Types

from ..stored import DeferredTensor, InMemory

_DESCRIBING = {Tensor.size, Tensor.dim, Tensor.numel, Tensor.is_floating_point, Tensor.element_size}
_DESCRIBING |= {getattr(Tensor, name).__get__ for name in ("shape", "ndim", "dtype")}


class OnDemand(Tensor):
    """It knows its shape and dtype. Any other use reads it into host memory, where it then stays.

    So peft can be given a whole model's state dict, and only the adapter is gathered.
    """

    deferred: DeferredTensor
    _whole: Tensor | None = None

    @staticmethod
    def of(deferred: DeferredTensor) -> "OnDemand":
        tensor = deferred.meta.as_subclass(OnDemand)
        tensor.deferred = deferred
        return tensor

    @classmethod
    def __torch_function__(cls, func: Func, types: Types, args: Args = (), kwargs: Kwargs | None = None) -> object:
        if func in _DESCRIBING:
            with _torch.no_overrides():
                return func(*args, **kwargs or {})
        args, kwargs = swapped(whole_of, args, kwargs or {})
        return func(*args, **kwargs)


def whole_of(tensor: Tensor) -> Tensor:
    if not isinstance(tensor, OnDemand):
        return tensor
    if tensor._whole is None:
        with torch.no_grad():
            tensor._whole = tensor.deferred.read().cpu()
    return tensor._whole


def deferred_of(tensor: Tensor) -> DeferredTensor:
    """A way to read any tensor that keeps no copy."""
    if isinstance(tensor, OnDemand) and tensor._whole is None:
        return tensor.deferred
    return InMemory(whole_of(tensor))  # It may have been written to.
