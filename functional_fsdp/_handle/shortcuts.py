"""Short ways for the commonest uses of a weight. They run the kernels that the general way would, and save the same.

The general way crosses into Python four times for each linear layer and step, and makes two handles.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from functional_fsdp import _torch

from . import full_precision
from .guards import Standing, before_use
from .handle import Handle, WeightHandle, read

# Functions that neither write to an operand nor return a view of one.
READS = frozenset({functional.linear, Tensor.mul, Tensor.add, torch.mul, torch.addmm, torch.conv1d, torch.conv2d})


def without_graph(func: Any, args: Any) -> Any:
    """One of `READS`, while gradients are off. NotImplemented if anything is out of the ordinary."""
    plain = []
    dtype = None
    weight = None
    for arg in args:
        if type(arg) is WeightHandle:
            source = arg._source
            if before_use(arg) is not Standing.ORDINARY:
                return NotImplemented
            arg = source.read()
            if source.call.may_write and source.weight.is_rounded:
                weight = arg
        elif type(arg) is not Tensor:
            if isinstance(arg, Tensor):
                return NotImplemented
            plain.append(arg)
            continue
        if arg.dtype is not (dtype := dtype or arg.dtype) or arg.layout is not torch.strided or not arg.is_contiguous():
            return NotImplemented
        plain.append(arg)
    result = func(*plain)
    if weight is not None and func is not functional.linear and result.shape == weight.shape:
        full_precision.note(func, args, {}, result)
    return result


def linear(x: Any, weight: Any, bias: Any = None) -> Any:
    """Runs with overrides off. NotImplemented if anything is out of the ordinary."""
    if (
        type(x) not in full_precision.PLAIN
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
    return _apply(x, weight, bias) if torch.is_grad_enabled() else _product(x, weight, bias)


def _product(x: Tensor, weight: Handle, bias: Handle | None) -> Tensor:
    # For a weight that requires no gradient, PyTorch would multiply a strided batch one matrix at a time.
    return functional.linear(x.contiguous(), read(weight), read(bias))


class Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Handle, bias: Handle | None) -> Tensor:
        for_x, for_weight, _ = ctx.needs_input_grad
        ctx.save_for_backward(x if for_weight else None, weight if for_x else None)
        ctx.set_materialize_grads(False)
        source = weight._source
        ctx.is_live = source.call.spec.is_live[source.weight.index]
        result = _product(x, weight, bias)
        return result if bias is None else result.detach()  # It is a view, which could not be edited in place.

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        if (grad := grads[0]) is None:
            return None, None, None
        x, weight = ctx.saved_tensors
        rows = grad.flatten(0, -2)
        for_x = None
        for_weight = None
        if weight is not None:
            with _torch.no_overrides():  # A pass that makes a graph must save the handle.
                for_x = rows.mm(weight if torch.is_grad_enabled() else read(weight))
            for_x = for_x.view(*grad.shape[:-1], for_x.shape[1])
        if x is not None and (not ctx.is_live or _torch.will_run(ctx.next_functions[1][0])):
            for_weight = rows.t().mm(x.flatten(0, -2))
        return for_x, for_weight, rows.sum(0) if ctx.needs_input_grad[2] else None


_apply = _torch.bare_apply(Linear)
