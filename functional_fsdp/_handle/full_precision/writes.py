"""Runs a write to a weight, a buffer or an argument on the exact values of its operands."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from functional_fsdp import _torch
from functional_fsdp._torch.arguments import among, name_of, swapped, written_by
from functional_fsdp._torch.typedefs import Args, Func, Kwargs

from ..handle import Handle
from ..operations import widened
from ..source import merged
from .exact_values import ExactValue, StoredTensor, exact_value_of, expression_of, has_entry, is_lost, is_table_empty
from .expressions import Memo
from .propagation import has_memory, is_dense, operands_of

Runner = Callable[[Func, Args, Kwargs], object]  # Runs an operation as it would run if nothing were tracked.
SET_DATA = Tensor.data.__set__  # type: ignore[attr-defined]


def exact_operand(tensor: Tensor, dtype: torch.dtype, memo: Memo | None = None) -> Tensor:
    """What a write to a tensor of this stored dtype takes for an operand. It has the operand's place in the graph."""
    with _torch.no_overrides():
        if not tensor.is_floating_point() or not (isinstance(tensor, Handle) or has_memory(tensor)):
            return tensor
        if isinstance(tensor, Handle) and tensor._source.exact_dtype(tensor._view):
            expression = expression_of(tensor)
        elif exact := exact_value_of(tensor):
            expression = exact.expression_for(tensor)
        else:
            return widened(tensor.as_subclass(Tensor) if isinstance(tensor, StoredTensor) else tensor, dtype)
        with _torch.plain_mode():
            value = expression.value(dtype, {} if memo is None else memo)
        return with_values(tensor, value) if value.shape == tensor.shape else widened(tensor, dtype)


def with_values(tensor: Tensor, values: Tensor) -> Tensor:
    """A new tensor with these values, whose gradient goes to `tensor`."""
    if not (tensor.requires_grad and torch.is_grad_enabled()):
        return values.clone()
    result = tensor.clone().to(values.dtype)  # A cast alone would leave a handle a handle.
    result.detach().copy_(values)
    return result


def exact_data(target: Handle, value: Tensor, dtype: torch.dtype) -> Tensor | None:
    """The exact value for `target.data = value`, if one is known. The two then share their memory in both dtypes."""
    _refuse_lost_for(target, [value])
    exact = exact_value_of(value)
    if exact is None:
        return value if value.dtype == dtype and not isinstance(value, Handle) else None
    exact.materialize(dtype)
    stored = exact.stored_view(value)
    return stored if is_dense(value) and not exact.is_exposed else merged(value.detach(), stored)


def for_shards(func: Func, args: Args, kwargs: Kwargs, refuses: bool = True) -> tuple[Args, Kwargs]:
    """The arguments with exact operands, if the operation writes to a shard outside a call.

    That happens when the Parameters' owner has paused its call, as for a backward pass. If `refuses`, an operand whose
    exact value is lost raises.
    """
    if is_table_empty():
        return args, kwargs
    targets = args[:1] if func == SET_DATA else written_by(func, args, kwargs)
    if not targets:
        return args, kwargs
    operands = [tensor for tensor in operands_of(args, kwargs) if all(tensor is not target for target in targets)]
    if refuses:
        _refuse_lost("a weight", operands)
    values = {id(tensor): exact_operand(tensor, targets[0].dtype) for tensor in operands if has_entry(tensor)}
    return swapped(lambda tensor: values.get(id(tensor), tensor), args, kwargs)


def stored_dtype_of(target: Tensor) -> torch.dtype | None:
    """The dtype that a write to this tensor is computed in, or None if the tensor is only a temporary."""
    if not target.is_floating_point():
        return None
    if isinstance(target, Handle):
        return target._source.exact_dtype(target._view) or target.dtype
    if exact := exact_value_of(target):
        return exact.stored_dtype
    return target.dtype if isinstance(target, StoredTensor) else None


def write_exactly(
    run: Runner, func: Func, args: Args, kwargs: Kwargs, targets: Sequence[Tensor], dtype: torch.dtype
) -> object:
    """Runs a write with each operand but its targets replaced by the exact value."""
    for handle in among(Handle, targets, None):
        _refuse_lost_for(handle, operands_of(args, kwargs))
    if kwargs.get("out") is not None:
        target_args: Args = ()
        target_kwargs: Kwargs = {"out": kwargs["out"]}
    else:
        target_args = args[:1]
        target_kwargs = {} if args else kwargs
    memo = Memo()
    other_args, other_kwargs = swapped(
        lambda tensor: exact_operand(tensor, dtype, memo),
        args[len(target_args) :],
        {name: value for name, value in kwargs.items() if name not in target_kwargs},
    )
    args = [*target_args, *other_args]
    kwargs = {**other_kwargs, **target_kwargs}
    rounded_targets = [(target, exact) for target in targets if (exact := exact_value_of(target))]
    if not rounded_targets:  # A buffer has its stored dtype already, and a handle sees to that below autograd.
        return run(func, args, kwargs)
    return _write_to_stored_copies(run, func, args, kwargs, rounded_targets)


def _write_to_stored_copies(
    run: Runner, func: Func, args: Args, kwargs: Kwargs, targets: list[tuple[Tensor, ExactValue]]
) -> object:
    """Runs a write on its targets' stored copies. A `copy_` of the result into each target keeps autograd informed."""
    with _torch.no_overrides():
        # Filling a row of a cache should not cost a pass over all of it.
        if name_of(func) == "__setitem__" and not operands_of(args[1:2], {}):
            part = args[0][args[1]]
            if part.untyped_storage() is args[0].untyped_storage():
                args = (part, ..., args[2])
                targets = [(part, targets[0][1])]
        copies = {}
        for target, exact in targets:
            if exact.stored_dtype is None:
                exact.materialize(torch.float32)
            stored = exact.stored_view(target)
            stored.copy_(merged(target.detach(), stored))
            copies[id(target)] = with_values(target, stored) if torch.is_grad_enabled() else stored
    args, kwargs = swapped(lambda tensor: copies.get(id(tensor), tensor), args, kwargs)
    result = run(func, args, kwargs)
    with _torch.no_overrides():
        for target, exact in targets:
            written = copies[id(target)]
            if written.shape != target.shape:
                raise RuntimeError(
                    f"{name_of(func)} resized an argument that compute_dtype had cast. Give it its size."
                )
            exact.stored_view(target).copy_(written.detach())
            target.copy_(written)
            exact.mark_written()
    target_of = {id(copies[id(target)]): target for target, _ in targets}
    if isinstance(result, tuple | list):
        return type(result)([target_of.get(id(item), item) for item in result])
    return target_of.get(id(result), result)


def _refuse_lost_for(target: Handle, operands: Sequence[Tensor]) -> None:
    source = target._source
    if source.is_weight and source.weight.is_rounded:
        _refuse_lost(source.weight.leaf.name, operands)


def _refuse_lost(name: str, operands: Sequence[Tensor]) -> None:
    if any(map(is_lost, operands)):
        raise RuntimeError(
            f"{name} would be written from a tensor that an earlier call computed from weights in the compute dtype, "
            "which would round what is stored. Keep that tensor in a buffer, or compute it outside a call. "
            "To store the rounded values, write a .clone() of it."
        )
