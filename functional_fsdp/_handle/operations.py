"""What mixed precision knows about an operation from its name, for eager and compiled code alike."""

import functools

import torch
from torch import Tensor

from functional_fsdp._torch.arguments import overloads_of, swapped
from functional_fsdp._torch.running_statistics import may_update_statistics
from functional_fsdp._torch.typedefs import Args, Func, Kwargs, OpOverload

# Operations that refuse operands of two dtypes.
PRODUCTS = frozenset(
    "linear bilinear matmul __matmul__ __rmatmul__ mm bmm mv dot addmm addbmm addmv baddbmm einsum tensordot inner "
    "conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d convolution prelu cdist lerp "
    "grouped_mm _grouped_mm multi_head_attention_forward scaled_dot_product_attention grid_sample "
    "lstm gru rnn_tanh rnn_relu lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell".split()
)
NORMS = frozenset({"layer_norm", "group_norm", "rms_norm", "instance_norm", "batch_norm"})
CASTS = frozenset({"float", "double", "half", "bfloat16", "type", "type_as", "to", "as_subclass"})
# Operations that are named like writes, and change a tensor's shape, memory or flags and not its values.
RESHAPING = frozenset(
    "resize_ resize_as_ set_ t_ transpose_ swapaxes_ swapdims_ squeeze_ unsqueeze_ as_strided_ detach_ "
    "share_memory_".split()
)
# How the names of a model's layers begin.
_LAYERS = ("linear", "bilinear", "conv", "embedding", "lstm", "gru", "rnn_", "multi_head_attention")
# Python's spellings of PyTorch's operators, and functions that are made of those.
_SPELLINGS = frozenset(
    "get getitem setitem len iter bool int float double half bfloat16 type cpu cuda tolist repr format ndimension "
    "nelement hash radd rsub rmul rdiv rtruediv rpow rmatmul truediv floordiv mod invert iadd isub imul idiv itruediv "
    "ipow ifloordiv imod normalize multi_head_attention_forward".split()
)


@functools.cache
def is_known(name: str) -> bool:
    """Whether the name tells which operands the operation writes to, if any. That of a collective does not."""
    if may_update_statistics(name):
        return False
    return name.strip("_") in _SPELLINGS or bool(_overloads(name))


@functools.cache
def is_arithmetic(name: str) -> bool:
    """Whether the operation computes from its operands' values alone, and is no layer of a model."""
    if not is_known(name) or name in NORMS or name.startswith(("new_", *_LAYERS)) or name.endswith("_like"):
        return False
    return not any(torch.Tag.nondeterministic_seeded in op.tags for op in _overloads(name))


def widened(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """A floating tensor in this dtype, unless its own is wider."""
    return tensor.to(dtype) if tensor.is_floating_point() and tensor.dtype.itemsize <= dtype.itemsize else tensor


def run_exact(func: Func, args: Args, kwargs: Kwargs, compute_dtype: torch.dtype, stored_dtype: torch.dtype) -> object:
    """Runs an operation as it would run without mixed precision, with the stored dtype for the compute dtype."""
    args, kwargs = swapped(lambda tensor: widened(tensor, stored_dtype), args, kwargs)
    args = [stored_dtype if arg is compute_dtype else arg for arg in args]
    return func(*args, **{name: stored_dtype if arg is compute_dtype else arg for name, arg in kwargs.items()})


def _overloads(name: str) -> list[OpOverload]:
    return overloads_of(name.strip("_") if name.endswith("__") else name)
