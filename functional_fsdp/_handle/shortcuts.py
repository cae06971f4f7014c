"""Fast paths for the commonest uses of a weight. They run the kernels that the general route would, and save the same.

The general route crosses into Python four times for each linear layer and step, and makes two handles. A fast path
returns NotImplemented if anything is out of the ordinary, and the general route then takes over.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from functional_fsdp import _torch
from functional_fsdp._torch.typedefs import Args, Func

from . import full_precision
from .guards import HandleStatus, before_use
from .handle import Handle, WeightHandle, read

# Functions that neither write to an operand nor return a view of one.
READS = frozenset({functional.linear, Tensor.mul, Tensor.add, torch.mul, torch.addmm, torch.conv1d, torch.conv2d})


def without_graph(func: Func, args: Args) -> object:
    """Runs one of `READS` straight on the gathered weights. Gradients must be off."""
    operands = []
    dtype = None
    rounded_weight = None  # One whose exact value a later write may need.
    for arg in args:
        if type(arg) is WeightHandle:
            source = arg._source
            if before_use(arg) is not HandleStatus.ORDINARY:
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
        if arg.dtype is not dtype or arg.layout is not torch.strided or not arg.is_contiguous():
            return NotImplemented
        operands.append(arg)
    result = func(*operands)
    if rounded_weight is not None and func is not functional.linear and result.shape == rounded_weight.shape:
        full_precision.track_results(func, args, {}, result)
    return result


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> object:
    """Runs `F.linear` as one autograd node. The caller has called `before_use`, and turned overrides off."""
    if (
        type(x) not in full_precision.PLAIN_TYPES
        or type(weight) is not WeightHandle
        or not (bias is None or type(bias) is WeightHandle)
    ):
        return NotImplemented
    dtype = x.dtype
    device = weight._source.call.device_type
    if dtype is not weight.dtype or not dtype.is_floating_point or not (x.ndim >= 2 == weight.ndim):
        return NotImplemented
    if bias is not None and (bias.dtype is not dtype or bias.ndim != 1):
        return NotImplemented
    if x.layout is not torch.strided or x.is_nested or torch.is_autocast_enabled(device) or _torch.has_tangents():
        return NotImplemented
    return _apply(x, weight, bias) if torch.is_grad_enabled() else _forward(x, weight, bias)


def _forward(x: Tensor, weight: Handle, bias: Handle | None) -> Tensor:
    # For a weight that requires no gradient, PyTorch would multiply a strided batch one matrix at a time.
    return functional.linear(x.contiguous(), read(weight), read(bias))


class HandleLinear(torch.autograd.Function):
    """`F.linear`, with a backward that gathers the weight again through its saved handle."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Handle, bias: Handle | None) -> Tensor:
        x_needs_grad, weight_needs_grad, _ = ctx.needs_input_grad
        ctx.save_for_backward(x if weight_needs_grad else None, weight if x_needs_grad else None)
        ctx.set_materialize_grads(False)
        source = weight._source
        ctx.is_live = source.call.spec.is_live[source.weight.index]
        result = _forward(x, weight, bias)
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
            with _torch.no_overrides():  # A pass that makes a graph must save the handle.
                grad_x = rows.mm(weight if torch.is_grad_enabled() else read(weight))
            grad_x = grad_x.view(*grad.shape[:-1], grad_x.shape[1])
        if x is not None and (not ctx.is_live or _torch.will_run(ctx.next_functions[1][0])):
            grad_weight = rows.t().mm(x.flatten(0, -2))
        grad_bias = rows.sum(0) if ctx.needs_input_grad[2] else None
        return grad_x, grad_weight, grad_bias


_apply = _torch.bare_apply(HandleLinear)
