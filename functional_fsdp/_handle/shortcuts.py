"""Fast paths for the commonest uses of a weight. They run the kernels that the general route would, and save the same.

The general route crosses into Python four times for each linear layer and step, and makes two handles. A fast path
returns NotImplemented if anything is out of the ordinary, and the general route then takes over.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from functional_fsdp import _torch
from functional_fsdp._torch.typedefs import Args, Func

from . import full_precision
from .full_precision import PLAIN_TYPES
from .guards import ORDINARY, before_use
from .handle import Handle, WeightHandle, read

_linear = functional.linear
_strided = torch.strided
_is_grad_enabled = torch.is_grad_enabled


def without_graph(func: Func, args: Args) -> object:
    """Runs a function straight on the gathered weights. It must neither write to an operand nor return a view."""
    if _is_grad_enabled():
        return NotImplemented
    operands = []
    dtype = None
    rounded_weight = None  # One whose exact value a later write may need.
    for arg in args:
        if type(arg) is WeightHandle:
            source = arg._source
            if before_use(arg) is not ORDINARY:
                return NotImplemented
            arg = source.read()
            if source.call.may_write and source.weight.is_rounded:
                rounded_weight = arg
        elif type(arg) is not Tensor:
            if isinstance(arg, Tensor):
                return NotImplemented
            operands.append(arg)
            continue
        dtype = dtype or arg.dtype
        if arg.dtype is not dtype or arg.layout is not _strided or not arg.is_contiguous():
            return NotImplemented
        operands.append(arg)
    result = func(*operands)
    if rounded_weight is not None and result.shape == rounded_weight.shape:
        full_precision.track_results(func, args, {}, result)
    return result


def _rank_if_alike(x: Tensor, weight: Handle) -> int:
    """The dimensions of a dense `x` that has the weight's floating dtype, and else 0. `x` must have no overrides."""
    dtype = x.dtype
    is_alike = dtype is weight._view.meta.dtype and dtype.is_floating_point
    return x.dim() if is_alike and x.layout is _strided and not x.is_nested else 0


# ---- F.linear


def linear(func: Func, args: Args) -> object:
    x, weight = args[:2]
    bias = args[2] if len(args) == 3 else None
    if type(weight) is not WeightHandle or type(x) not in PLAIN_TYPES or before_use(weight) is not ORDINARY:
        return NotImplemented
    meta = weight._view.meta
    if bias is None:
        # A token of `generate` finds the CPU's caches cold, so each question that it spares counts.
        if not _is_grad_enabled() and type(x) is Tensor and x.dtype is meta.dtype and x.layout is _strided:
            return _linear(x.contiguous(), weight._source.read())
    else:
        if type(bias) is not WeightHandle or before_use(bias) is not ORDINARY:
            return NotImplemented
        if bias._view.meta.dtype is not meta.dtype or bias._view.meta.ndim != 1:
            return NotImplemented
    with _torch.no_overrides():
        if meta.ndim != 2 or _rank_if_alike(x, weight) < 2:
            return NotImplemented
        if not _is_grad_enabled():
            return _product(x, weight, bias)
        if torch.is_autocast_enabled(weight._source.call.device_type) or _torch.has_tangents():
            return NotImplemented
        return _apply_linear(x, weight, bias)


def _product(x: Tensor, weight: Handle, bias: Handle | None) -> Tensor:
    # For a weight that requires no gradient, PyTorch would multiply a strided batch one matrix at a time.
    return _linear(x.contiguous(), weight._source.read(), None if bias is None else bias._source.read())


class HandleLinear(torch.autograd.Function):
    """`F.linear`, with a backward that gathers the weight again through its saved handle."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Handle, bias: Handle | None) -> Tensor:
        _save(ctx, x, weight)
        ctx.shape = x.shape
        result = _product(x, weight, bias)
        return result if bias is None else result.detach()  # It is a view, which could not be edited in place.

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        grad = grads[0]
        if grad is None:
            return None, None, None
        x, weight = ctx.saved_tensors
        rows = grad.flatten(0, -2)
        grad_x = None
        grad_weight = None
        if weight is not None:
            grad_x = _times_saved(Tensor.mm, rows, weight).view(ctx.shape)
        if x is not None and _wants_weight(ctx):
            grad_weight = rows.t().mm(x.flatten(0, -2))
        grad_bias = rows.sum(0) if ctx.needs_input_grad[2] else None
        return grad_x, grad_weight, grad_bias


# ---- An activation times a weight that is broadcast over it, as in a norm


def scale(func: Func, args: Args) -> object:
    if len(args) != 2:
        return NotImplemented
    x, weight = args
    if is_weight_first := type(x) is WeightHandle:
        x, weight = weight, x
    if type(x) is not Tensor or type(weight) is not WeightHandle or _rank_if_alike(x, weight) <= weight._view.meta.ndim:
        return without_graph(func, args)
    if before_use(weight) is not ORDINARY or full_precision.exact_value_of(x):
        return NotImplemented
    if not _is_grad_enabled():
        return _scaled(x, weight, is_weight_first)
    return NotImplemented if _torch.has_tangents() else _apply_scale(x, weight, is_weight_first)


def _scaled(x: Tensor, weight: Handle, is_weight_first: bool) -> Tensor:
    """The order decides the result's strides."""
    return weight._source.read().mul(x) if is_weight_first else x.mul(weight._source.read())


class HandleScale(torch.autograd.Function):
    """Autograd sums each gradient over the dimensions that were broadcast."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Handle, is_weight_first: bool) -> Tensor:
        _save(ctx, x, weight)
        return _scaled(x, weight, is_weight_first)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        grad = grads[0]
        if grad is None:
            return None, None, None
        x, weight = ctx.saved_tensors
        grad_x = None if weight is None else _times_saved(Tensor.mul, grad, weight)
        return grad_x, grad.mul(x) if x is not None and _wants_weight(ctx) else None, None


# ---- What the two nodes share. Their first inputs are the activation and the weight.


def _save(ctx: Any, x: Tensor, weight: Handle) -> None:
    needs_grad = ctx.needs_input_grad
    ctx.save_for_backward(x if needs_grad[1] else None, weight if needs_grad[0] else None)
    ctx.set_materialize_grads(False)
    source = weight._source
    ctx.is_live = source.call.spec.is_live[source.weight.index]


def _wants_weight(ctx: Any) -> bool:
    """Whether this pass has a use for the weight's gradient. Autograd cannot be asked that about a leaf."""
    return not ctx.is_live or _torch.will_run(ctx.next_functions[1][0])


def _times_saved(product: Callable[[Tensor, Tensor], Tensor], grad: Tensor, weight: Tensor) -> Tensor:
    if not _is_grad_enabled():
        return product(grad, weight._source.read() if type(weight) is WeightHandle else read(weight))
    with _torch.no_overrides():  # A pass that makes a graph must save the handle.
        return product(grad, weight)


_apply_linear = _torch.bare_apply(HandleLinear)
_apply_scale = _torch.bare_apply(HandleScale)

SHORTCUTS: dict[Func, Callable[[Func, Args], object]] = {
    functional.linear: linear,
    Tensor.mul: scale,
    torch.mul: scale,
    Tensor.add: without_graph,
    torch.addmm: without_graph,
    torch.conv1d: without_graph,
    torch.conv2d: without_graph,
}
