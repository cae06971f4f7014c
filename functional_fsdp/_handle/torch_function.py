"""A handle's `__torch_function__`: the general route of an operation on a weight, above autograd.

It checks the handles, answers what a Parameter would, applies mixed precision, and passes the rest on to autograd.
"""

import torch
from torch import Tensor

from functional_fsdp import _torch
from functional_fsdp._torch.arguments import among, name_of, swapped
from functional_fsdp._torch.typedefs import Args, Func, Kwargs, Types

from . import full_precision, precision
from .full_precision import PLAIN_TYPES
from .guards import ALTERED, STALE, as_altered, before_use, brought_up_to_date
from .handle import Handle, plain
from .parameter import OVERRIDES
from .shortcuts import SHORTCUTS

RECURRENT = {"lstm", "gru", "rnn_tanh", "rnn_relu"}


def torch_function(cls: type, func: Func, types: Types, args: Args = (), kwargs: Kwargs | None = None) -> object:
    if not kwargs and (shortcut := SHORTCUTS.get(func)):
        result = shortcut(func, args)
        if result is not NotImplemented:
            return result
    if len(types) > 1 and precision.UncastBuffer in types:
        return NotImplemented  # It chooses its own dtype first, and calls again.
    kwargs = kwargs or {}
    is_mixed = False
    is_altered = False
    for handle in among(Handle, args, kwargs):
        call = handle._source.call
        status = before_use(handle)
        if status is STALE:
            args, kwargs = swapped(brought_up_to_date, args, kwargs)
            return func(*args, **kwargs)
        is_mixed |= call.is_mixed
        is_altered |= status is ALTERED
    if override := OVERRIDES.get(func):
        result = override(*args, **kwargs)
        if result is not NotImplemented:
            return result
    if is_altered:
        args, kwargs = swapped(as_altered, args, kwargs)
    if len(types) > 1 and any(other not in PLAIN_TYPES and not issubclass(other, Handle) for other in types):
        if is_mixed and (operands := precision.cast_operands(func, args, kwargs)):
            args, kwargs = operands
        args, kwargs = swapped(_passive, args, kwargs)
        return func(*args, **kwargs)
    with _torch.no_overrides():
        if call.device_type == "cuda" and name_of(func) in RECURRENT:  # cuDNN reads its weights' storage.
            args, kwargs = swapped(plain, args, kwargs)
        if not is_mixed:
            return func(*args, **kwargs)
        if call.may_write or full_precision.TrackedTensor in types:
            return full_precision.track(precision.run_on_handles, func, args, kwargs)
        return precision.run_on_handles(func, args, kwargs)


class PassiveHandle(Handle):
    """A handle with no `__torch_function__`, which leaves an operation to the other subclasses among its arguments."""

    __slots__ = ()
    __torch_function__ = _torch.NO_TORCH_FUNCTION


def _passive(tensor: Tensor) -> Tensor:
    if not isinstance(tensor, Handle):
        return tensor
    with _torch.no_overrides():
        alias: Tensor = torch.ops.aten.alias(tensor)
    alias.__class__ = PassiveHandle
    return alias
