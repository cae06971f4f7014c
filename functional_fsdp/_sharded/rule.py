"""The one rule by which a sharded tensor computes, below autograd. None of `DTensor`'s own rules is used.

Element-wise work runs on the local tensors. A reduction is local work and one collective. Everything else goes
through the whole tensor.
"""

import contextlib
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from functional_fsdp import _torch
from functional_fsdp._torch.arguments import among, swapped

from . import elementwise, raw, reductions, views, whole
from .operators import Kind, operator_of
from .tensor import Sharded, claim

_ROUTES = {
    Kind.ELEMENTWISE: elementwise.run,
    Kind.VIEW: views.run,
    Kind.RESHAPE_IN_PLACE: views.reshape_in_place,
    Kind.COLLECTIVE: whole.run_collective,
    Kind.OTHER: reductions.run,
}
_NOTHING = contextlib.nullcontext()


@_torch.never_compiled
def dispatch(cls: type, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    kwargs = kwargs or {}
    op = operator_of(func)
    if len(types) > 1 or types[0] is not Sharded:
        if any(hasattr(kind, "_redirects") for kind in types):
            return NotImplemented
        args, kwargs = swapped(_as_sharded, args, kwargs)
    with _torch.no_overrides():
        if op.kind is Kind.COMPOSITE:
            with in_force():
                return _torch.decompose(func, args, kwargs)
        if func is torch.ops.aten.set_.source_Tensor and isinstance(args[0], Sharded):
            raw.assign(*args)
            return args[0]
        if func is torch.ops.aten.index_put_.default and _is_masking(*args, **kwargs):
            op = operator_of(torch.ops.aten.masked_fill_.Tensor)
            args = (args[0], args[1][0], args[2])
            kwargs = {}
        with _torch.lazy_bits_resolved() if _may_have_lazy_bits(args) else _NOTHING:
            result = _ROUTES[op.kind](op, args, kwargs)
            return whole.run(op, args, kwargs) if result is NotImplemented else result


Sharded.__torch_dispatch__ = classmethod(dispatch)  # type: ignore[method-assign, assignment]


class Rule(_torch.TorchDispatchMode):
    """For the releases in which `DTensor`'s own rules go before a subclass's."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if Sharded in types and (result := dispatch(Sharded, func, types, args, kwargs)) is not NotImplemented:
            return result
        return func(*args, **(kwargs or {}))


def in_force() -> contextlib.AbstractContextManager[Any]:
    return Rule() if _torch.DTENSOR_IGNORES_SUBCLASSES else _NOTHING


def _without_a_function(func: Any, args: Any, kwargs: Any) -> Any:
    """No mode is in force for what skips `__torch_function__`. `DTensor` has no rule of its own for these."""
    if not any(isinstance(leaf, Sharded) for leaf in _torch.pytree.tree_leaves(args)):
        raise NotImplementedError(f"{func} does not take a DTensor")
    return dispatch(Sharded, func, (Sharded, Tensor), args, kwargs)


if _torch.DTENSOR_IGNORES_SUBCLASSES:
    _torch.handle_for_dtensors(("c10d::", "aten::set_."), _without_a_function)


def _as_sharded(tensor: Tensor) -> Tensor:
    return claim(_torch.alias_dtensor(tensor)) if type(tensor) is DTensor else tensor


def _is_masking(target: Tensor, indices: Any, value: Tensor, accumulate: bool = False) -> bool:
    """As in `weight[mask] = 0`."""
    if accumulate or value.ndim or value.dtype != target.dtype or len(indices) != 1 or indices[0] is None:
        return False
    return bool(
        indices[0].dtype == torch.bool and (indices[0].shape, indices[0].device) == (target.shape, target.device)
    )


def _may_have_lazy_bits(args: Any) -> bool:
    return any(tensor.is_complex() or tensor.is_neg() for tensor in among(Tensor, args, None))
