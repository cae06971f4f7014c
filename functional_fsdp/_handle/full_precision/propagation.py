"""Decides which results of an operation get an exact value: arithmetic on weights and buffers, but no activations.

Compiled blocks decide by `propagates` and `is_narrowed` too.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from functional_fsdp._torch.typedefs import Args, Kwargs

from ..handle import Handle
from ..operations import CASTS, PRODUCTS, is_arithmetic
from .exact_values import StoredTensor, exact_value_of
from .expressions import Expression

# Without limits, a residual stream that begins at a position table would be tracked through the whole model.
MAX_HELD_TENSORS = 8
MAX_DEPTH = 128


def propagates(name: str, rounded: Sequence[Sequence[int]], has_activation: bool, result: Sequence[int]) -> bool:
    """Whether a result of this shape gets an exact value, given the shapes of the operands that were rounded.

    A weight that is broadcast over an activation, or multiplied with one as a matrix, is being applied and not updated.
    """
    if not rounded or not is_arithmetic(name):
        return False
    if not has_activation:
        return True
    return (name not in PRODUCTS or name == "lerp") and result in rounded


def is_narrowed(name: str, buffer: torch.dtype, result: torch.dtype) -> bool:
    """Whether an operation rounded a buffer to an activation's dtype. A cast is the model's own choice."""
    return result.itemsize < buffer.itemsize and name not in CASTS


def rounded_to(name: str, operands: Sequence[Tensor], result: Tensor) -> torch.dtype | None:
    """The compute dtype that the operands were rounded to, or None if the result is to have no exact value."""
    if not result.is_floating_point():
        return None
    compute_dtype = None
    rounded = []
    has_activation = False
    for tensor in operands:
        if isinstance(tensor, Handle):
            source = tensor._source
            is_rounded = source.call.may_write and source.call.is_running and source.exact_dtype(tensor._view)
            dtype = source.weight.meta.dtype if is_rounded else None
        elif not has_memory(tensor):
            return None
        elif (exact := exact_value_of(tensor)) and exact.argument is None:
            dtype = exact.compute_dtype
        elif isinstance(tensor, StoredTensor):
            dtype = result.dtype if is_narrowed(name, tensor.dtype, result.dtype) else None
        else:
            dtype = None
            has_activation = has_activation or (tensor.is_floating_point() and tensor.ndim > 0)
        if dtype is not None:
            compute_dtype = dtype
            rounded.append(tensor.shape)
    return compute_dtype if propagates(name, rounded, has_activation, result.shape) else None


def is_within_limits(expression: Expression) -> bool:
    return len(expression.held) <= MAX_HELD_TENSORS and expression.depth <= MAX_DEPTH


def operands_of(args: Args, kwargs: Kwargs) -> list[Tensor]:
    """The tensors among the arguments, in lists of any depth, in the order that `swapped` visits them."""
    operands = []
    for value in (*args, *kwargs.values()):
        if isinstance(value, Tensor):
            operands.append(value)
        elif type(value) is list or type(value) is tuple:
            operands += operands_of(value, {})
    return operands


def has_memory(tensor: Tensor) -> bool:
    """Whether a tensor's values are in its own strided storage, unlike those of a handle or a sparse tensor."""
    is_ordinary = type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__ and not hasattr(tensor, "_redirects")
    return is_ordinary and tensor.layout is torch.strided and not tensor.is_nested


def is_dense(tensor: Tensor) -> bool:
    """Whether a tensor fills its storage, so that any view of that storage is a view of the tensor."""
    return tensor.storage_offset() == 0 and 0 < tensor.nbytes == tensor.untyped_storage().nbytes()
