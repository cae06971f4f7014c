"""Mixed precision inside a call: weights have their compute dtype, and what meets them follows."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_buffer_registration_hook

from functional_fsdp import _torch
from functional_fsdp._torch.arguments import among, name_of, swapped, written_by

from . import full_precision
from .handle import Handle
from .operations import CASTS, NORMS, PRODUCTS

Arguments = tuple[list[Any], dict[str, Any]]


def run(func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Runs an operation on a handle."""
    if (cast := aligned(func, args, kwargs)) is None:
        return func(*args, **kwargs)
    result = func(*cast[0], **cast[1])
    if name_of(func) in NORMS:
        return result.to(_floats(args, kwargs)[0].dtype)
    return result


def aligned(func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Arguments | None:
    """A product runs in its weight's dtype, and a norm in the widest one. None if nothing needs a cast."""
    name = name_of(func)
    if name not in PRODUCTS and name not in NORMS:
        return None
    floats = _floats(args, kwargs)
    if len({tensor.dtype for tensor in floats}) < 2:
        return None
    if name in NORMS:
        dtype = max((tensor.dtype for tensor in floats), key=lambda dtype: dtype.itemsize)
        # Batch norm takes narrow activations with float32 statistics, and so saves no wide copy.
        spared = floats[0] if name == "batch_norm" and dtype == torch.float32 else None
        return swapped(lambda tensor: tensor if tensor is spared else _cast(tensor, dtype), args, kwargs)
    weight = next((tensor for tensor in floats if isinstance(tensor, Handle)), None)
    if weight is None or torch.is_autocast_enabled(weight.device.type):
        return None
    return swapped(lambda tensor: _cast(tensor, weight.dtype), args, kwargs)


class UncastBuffer(full_precision.Stored):
    """A floating buffer, or what is computed from buffers alone, in a call that computes in another dtype.

    It keeps its own precision until it meets an activation, and then takes the activation's dtype. So rotary
    frequencies are never rounded, and a position table does not widen the whole model.
    """

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return full_precision.follow(meet, func, args, kwargs or {})


def meet(func: Any, args: Any, kwargs: Any) -> Any:
    """Runs an operation on a loose tensor."""
    name = name_of(func)
    with _torch.no_overrides():
        if name in ("__get__", "__set__", "__delete__", "requires_grad_"):
            result = func(*args, **kwargs)
            return as_uncast_buffer(result) if type(result) is Tensor and func != _torch.GET_VIEW_BASE else result
        floats = _floats(args, kwargs)
        targets = written_by(func, args, kwargs)
        loose = [tensor for tensor in floats if isinstance(tensor, UncastBuffer)]
        firm = [tensor for tensor in floats if not isinstance(tensor, UncastBuffer)]
        dtype, stays_loose = _common_dtype(name, loose, firm, targets)
        bare = {id(tensor): without_uncast_class(tensor) for tensor in among(UncastBuffer, args, kwargs)}
        moved = {id(tensor) for tensor in (firm if stays_loose else loose)} - set(map(id, targets))

    def swap(tensor: Tensor) -> Tensor:
        found = bare.get(id(tensor), tensor)
        return found.to(dtype) if dtype is not None and id(tensor) in moved else found

    cast_args, cast_kwargs = swapped(swap, args, kwargs)
    result = func(*cast_args, **cast_kwargs)
    if name in CASTS:
        stays_loose = name == "to" and not among(torch.dtype, args, kwargs) and not firm
    if stays_loose and args and result is bare.get(id(args[0]), bare):
        return args[0]
    if stays_loose and isinstance(result, Tensor):
        return as_uncast_buffer(result)
    if stays_loose and isinstance(result, tuple | list):
        return _torch.pytree.tree_map_only(Tensor, as_uncast_buffer, result)
    return result


def _common_dtype(
    name: str, loose: Sequence[Tensor], firm: list[Tensor], targets: list[Tensor]
) -> tuple[torch.dtype | None, bool]:
    """The dtype that the operands meet in, if any must change, and whether the result is still a buffer's."""
    if not firm:
        return None, True
    if not loose or name in CASTS or "batch_norm" in name or name in NORMS or name.endswith("_as"):
        return None, False
    if targets:
        return targets[0].dtype, isinstance(targets[0], UncastBuffer)
    # As in PyTorch, a scalar has no say in the dtype.
    activations = [tensor for tensor in firm if tensor.ndim and not isinstance(tensor, Handle)]
    if not activations and name not in PRODUCTS:
        return None, True
    return (activations or [tensor for tensor in firm if tensor.ndim] or loose)[0].dtype, False


def as_uncast_buffer(tensor: Tensor) -> Tensor:
    return tensor.as_subclass(UncastBuffer) if type(tensor) is Tensor and tensor.is_floating_point() else tensor


def without_uncast_class(tensor: Tensor) -> Tensor:
    with _torch.no_overrides():
        return tensor.as_subclass(Tensor) if isinstance(tensor, UncastBuffer) else tensor


def keep_buffers_exact() -> contextlib.AbstractContextManager[Any]:
    """`self.average = ...` is a write too."""
    return register_module_buffer_registration_hook(_assigned)  # type: ignore[arg-type]


def _assigned(module: nn.Module, name: str, value: Tensor | None) -> Tensor | None:
    old = _torch.tables(module)[1].get(name)
    if type(old) is not UncastBuffer or value is None or not full_precision.twin_of(value):
        return None
    return as_uncast_buffer(full_precision.exact(value, old.dtype))


def _floats(args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Tensor]:
    return [tensor for tensor in among(Tensor, args, kwargs) if tensor.is_floating_point()]


def _cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor.to(dtype) if tensor.is_floating_point() else tensor
