"""Follows a gradient that no rank produced through element-wise work, so that an optimizer still skips it.

Such a gradient is zero everywhere, so whatever is computed from it and from numbers is one known constant too.
"""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from functional_fsdp import _torch
from functional_fsdp._torch.typedefs import Args, Func, Kwargs

from .operators import OperatorInfo
from .tensor import Sharded, base_of

# How many leading operands keep the result at zero if one is zero, whatever the others are: a norm, a bound or a mask.
_ABSORBING = {"mul": 2, "div": 1, "clamp": 1, "clamp_min": 1, "clamp_max": 1, "clone": 1, "_to_copy": 1}


def constant_of(tensor: Tensor) -> complex | None:
    """The value of every element, if the tensor stems from unused gradients alone."""
    return tensor._view_base.constant if isinstance(tensor, Sharded) and tensor._view_base else None


def with_constant(tensor: Sharded, constant: complex | None) -> Sharded:
    if constant is not None:
        base_of(tensor).constant = constant
    return tensor


def keep_if_equal(target: Sharded, constant: complex | None) -> None:
    """After a write of `constant`, which may have reached only some elements, forgets any other constant."""
    if target._view_base and target._view_base.constant != constant:
        target._view_base.constant = None


def constants(op: OperatorInfo, rows: list[Sequence[Tensor]], args: Args, kwargs: Kwargs) -> dict[int, complex]:
    """The results of an element-wise operator that are known constants, by index. `rows` has each one's operands."""
    indices = [index for index, row in enumerate(rows) if any(constant_of(tensor) is not None for tensor in row)]
    if not indices or op.name.endswith("_like") or op.name.startswith("_fused_"):
        return {}
    results = {index: _constant(op, rows[index], [_item(arg, index) for arg in args], kwargs) for index in indices}
    return {index: constant for index, constant in results.items() if constant is not None}


def _item(arg: object, index: int) -> object:
    return [arg[index]] if type(arg) is list else arg


def _constant(op: OperatorInfo, row: Sequence[Tensor], args: Args, kwargs: Kwargs) -> complex | None:
    name = op.name.removeprefix("_foreach_").removesuffix("_")
    bounds = [arg for arg in args[1:] if name.startswith("clamp") and arg is not None]
    is_computable = bounds and not any(isinstance(bound, Tensor) for bound in _torch.pytree.tree_leaves(bounds))
    if not is_computable and any(constant_of(tensor) == 0 for tensor in row[: _ABSORBING.get(name, 0)]):
        return 0
    return None if name == "_to_copy" else sampled(op.func, args, kwargs)  # A sample must not go to the device.


def sampled(func: Func, args: Args, kwargs: Kwargs) -> complex | None:
    """The one value that an element-wise function can have for these operands, if there is only one."""
    leaves, structure = _torch.pytree.tree_flatten((args, kwargs))
    results = set()
    with _torch.no_dispatch():
        for sample in itertools.product(*(_samples(leaf) if isinstance(leaf, Tensor) else [leaf] for leaf in leaves)):
            copies = [leaf.clone() if isinstance(leaf, Tensor) else leaf for leaf in sample]
            sample_args, sample_kwargs = _torch.pytree.tree_unflatten(copies, structure)
            result = func(*sample_args, **sample_kwargs)
            outputs = sample_args[0] if result is None else result
            results |= {output.item() for output in _torch.pytree.tree_leaves(outputs)}
    return results.pop() if len(results) == 1 else None


def _samples(tensor: Tensor) -> list[Tensor]:
    """Every value that a tensor's elements may have, as scalars. The list is empty if there are too many."""
    values: list[complex] = [False, True] if tensor.dtype == torch.bool else []
    if (constant := constant_of(tensor)) is not None:
        values = [constant]
    elif type(tensor) is Tensor and tensor.is_cpu and not tensor.ndim:  # Assigning a Python number makes such a tensor.
        values = [tensor.item()]
    return [torch.full((), value, dtype=tensor.dtype, device="cpu") for value in values]
