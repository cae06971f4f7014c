"""Puts the casts of mixed precision into the trace of a module, where all weights and buffers are plain tensors.

The compiler cannot trace a handle or an `UncastBuffer`. So at each traced operation a mode asks the `DtypeTracker`
what eager code would do, and does that in the graph. Where eager code would keep an expression for an exact value, the
graph computes the value, and the backend drops those that no write takes.
"""

import torch
from torch import Tensor, fx, nn
from torch.overrides import TorchFunctionMode

from functional_fsdp._handle.operations import run_exact
from functional_fsdp._torch.arguments import swapped
from functional_fsdp._torch.compiler import dynamo
from functional_fsdp._torch.typedefs import Args, Func, Kwargs, Types

from .dtype_tracker import Casts, DtypeTracker, TracedOperation


def call_with_casts(module: nn.Module, args: Args, kwargs: Kwargs) -> object:
    with _CastingMode():
        return dynamo.call_module(module, args, kwargs)


class _CastingMode(TorchFunctionMode):
    """Exists only in a trace. The functions that it passes to `while_tracing` read and set its variables by name."""

    def __torch_function__(self, func: Func, types: Types, args: Args = (), kwargs: Kwargs | None = None) -> object:
        kwargs = kwargs or {}
        operation = func, args, list(kwargs.items())  # noqa: F841
        casts: Casts | None = None
        exact_operands: list[Tensor | None] = []
        writes_buffer = False
        dynamo.while_tracing(_before_operation)
        run_args, run_kwargs = _replaced(exact_operands, args, kwargs) if writes_buffer else (args, kwargs)
        if casts is not None:
            dtypes = list(casts[0])
            run_args, run_kwargs = swapped(lambda tensor: tensor.to(dtypes.pop(0)), run_args, run_kwargs)
        result = func(*run_args, **run_kwargs)
        if casts is not None and casts[1] is not None:
            result = result.to(casts[1])
        precisions: tuple[torch.dtype, torch.dtype] | None = None
        dynamo.while_tracing(_after_operation)
        if precisions is not None:
            exact_result = run_exact(func, *_replaced(exact_operands, args, kwargs), *precisions)  # noqa: F841
            dynamo.while_tracing(_after_exact_result)
        return result


def _replaced(replacements: list[Tensor | None], args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
    """The arguments, with each tensor replaced by the next of the replacements unless that is None."""
    left = list(replacements)

    def replace(tensor: Tensor) -> Tensor:
        replacement = left.pop(0) if left else None
        return tensor if replacement is None else replacement

    return swapped(replace, args, kwargs)


# ---- These run when the trace gets to them, and are not traced themselves


def _before_operation(context: object) -> None:
    frame = dynamo.TracedFrame(context)
    tracker = DtypeTracker.current.get()
    operation = _operation_in(frame)
    frame.assign("casts", tracker.casts_for(operation))
    frame.assign("writes_buffer", tracker.note_write(operation))
    frame.assign_list("exact_operands", [tracker.exact_values.get(node) for node in operation.operands])


def _after_operation(context: object) -> None:
    frame = dynamo.TracedFrame(context)
    tracker = DtypeTracker.current.get()
    operation = _operation_in(frame)
    result = frame.read("result")
    tracker.note_roles(operation, result)
    frame.assign("precisions", tracker.note_rounding(operation, result))


def _after_exact_result(context: object) -> None:
    frame = dynamo.TracedFrame(context)
    result: fx.Node = frame.read("result")
    DtypeTracker.current.get().set_exact_value(result, frame.variable("exact_result"))


def _operation_in(frame: dynamo.TracedFrame) -> TracedOperation:
    func, args, pairs = frame.read("operation")
    return TracedOperation(func, args, dict(pairs))
