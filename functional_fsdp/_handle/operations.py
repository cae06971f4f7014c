"""What mixed precision knows about an operation, for eager and compiled code alike."""

import functools
from typing import Any

import torch
from torch import Tensor

from functional_fsdp._torch.arguments import overloads_of, swapped

# Operations that refuse operands of two dtypes.
PRODUCTS = frozenset(
    "linear bilinear matmul __matmul__ __rmatmul__ mm bmm mv dot addmm addbmm addmv baddbmm einsum tensordot inner "
    "conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d convolution prelu cdist lerp "
    "grouped_mm _grouped_mm multi_head_attention_forward scaled_dot_product_attention grid_sample "
    "lstm gru rnn_tanh rnn_relu lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell".split()
)
NORMS = frozenset({"layer_norm", "group_norm", "rms_norm", "instance_norm", "batch_norm"})
CASTS = frozenset({"float", "double", "half", "bfloat16", "type", "type_as", "to", "as_subclass"})
RESHAPING = frozenset(
    "resize_ resize_as_ set_ t_ transpose_ swapaxes_ swapdims_ squeeze_ unsqueeze_ as_strided_ detach_ "
    "share_memory_".split()
)
_LAYERS = ("linear", "bilinear", "conv", "embedding", "lstm", "gru", "rnn_", "multi_head_attention")
# Python's spellings of PyTorch's operators, and functions that are made of those.
_SPELLINGS = frozenset(
    "get getitem setitem len iter bool int float double half bfloat16 type cpu cuda tolist repr format ndimension "
    "nelement hash radd rsub rmul rdiv rtruediv rpow rmatmul truediv floordiv mod invert iadd isub imul idiv itruediv "
    "ipow ifloordiv imod normalize multi_head_attention_forward".split()
)


@functools.cache
def is_known(name: str) -> bool:
    """Whether it leaves its operands' memory alone, unless its name says otherwise. A collective does not."""
    if "batch_norm" in name or "instance_norm" in name:
        return False
    return name.strip("_") in _SPELLINGS or bool(_overloads(name))


@functools.cache
def is_arithmetic(name: str) -> bool:
    """Whether it computes from its operands' values alone, and is no layer of a model."""
    if not is_known(name) or name in NORMS or name.startswith(("new_", *_LAYERS)) or name.endswith("_like"):
        return False
    return not any(torch.Tag.nondeterministic_seeded in op.tags for op in _overloads(name))


def widened(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor.to(dtype) if tensor.is_floating_point() and tensor.dtype.itemsize <= dtype.itemsize else tensor


def unrounded(func: Any, args: Any, kwargs: Any, narrow: torch.dtype, wide: torch.dtype) -> Any:
    """Runs an operation as it would run if the compute dtype, `narrow`, were the stored one."""
    args, kwargs = swapped(lambda tensor: widened(tensor, wide), args, kwargs)
    args = [wide if arg is narrow else arg for arg in args]
    return func(*args, **{name: wide if arg is narrow else arg for name, arg in kwargs.items()})


def _overloads(name: str) -> list[Any]:
    return overloads_of(name.strip("_") if name.endswith("__") else name)
