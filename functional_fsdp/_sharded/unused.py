"""Follows a gradient that no rank produced through element-wise work, so that an optimizer still skips it.

Such a gradient is zero everywhere, so whatever is computed from it and from numbers is one known constant too.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from functional_fsdp import _torch

from .operators import Operator
from .tensor import Sharded, base_of

# Which operands keep the result at zero, whatever the others are: a norm, a bound or a mask.
_ABSORBING = {"mul": 2, "div": 1, "clamp": 1, "clamp_min": 1, "clamp_max": 1, "clone": 1, "_to_copy": 1}


def constant_of(tensor: Tensor) -> complex | None:
    return tensor._viewed.constant if isinstance(tensor, Sharded) and tensor._viewed else None


def marked(tensor: Sharded, constant: complex | None) -> Sharded:
    if constant is not None:
        base_of(tensor).constant = constant
    return tensor


def keep_if_equal(target: Sharded, constant: complex | None) -> None:
    """After a write, which may have reached only some of the elements."""
    if target._viewed and target._viewed.constant != constant:
        target._viewed.constant = None


def constants(op: Operator, rows: list[Sequence[Tensor]], args: Any, kwargs: Any) -> dict[int, complex]:
    """By the place of a result in its list. `rows` are each result's operands."""
    places = [at for at, row in enumerate(rows) if any(constant_of(tensor) is not None for tensor in row)]
    if not places or op.name.endswith("_like") or op.name.startswith("_fused_"):
        return {}
    found = {at: _constant(op, rows[at], [_item(arg, at) for arg in args], kwargs) for at in places}
    return {at: constant for at, constant in found.items() if constant is not None}


def _item(arg: Any, at: int) -> Any:
    return [arg[at]] if type(arg) is list else arg


def _constant(op: Operator, row: Sequence[Tensor], args: list[Any], kwargs: Any) -> complex | None:
    name = op.name.removeprefix("_foreach_").removesuffix("_")
    bounds = [arg for arg in args[1:] if name.startswith("clamp") and arg is not None]
    is_computable = bounds and not any(isinstance(bound, Tensor) for bound in _torch.pytree.tree_leaves(bounds))
    if not is_computable and any(constant_of(tensor) == 0 for tensor in row[: _ABSORBING.get(name, 0)]):
        return 0
    return None if name == "_to_copy" else sampled(op.func, args, kwargs)  # A sample must not go to the device.


def sampled(func: Any, args: Any, kwargs: Any) -> complex | None:
    """The one value that an element-wise function can have for these operands, if there is only one."""
    leaves, structure = _torch.pytree.tree_flatten((args, kwargs))
    results = set()
    with _torch.no_dispatch():
        for sample in itertools.product(*(_samples(leaf) if isinstance(leaf, Tensor) else [leaf] for leaf in leaves)):
            copies = [leaf.clone() if isinstance(leaf, Tensor) else leaf for leaf in sample]
            given, named = _torch.pytree.tree_unflatten(copies, structure)
            outputs = given[0] if (result := func(*given, **named)) is None else result
            results |= {output.item() for output in _torch.pytree.tree_leaves(outputs)}
    return results.pop() if len(results) == 1 else None


def _samples(tensor: Tensor) -> list[Tensor]:
    """Every value that its elements may have, or none if there are too many."""
    values: list[Any] = [False, True] if tensor.dtype == torch.bool else []
    if (constant := constant_of(tensor)) is not None:
        values = [constant]
    elif type(tensor) is Tensor and tensor.is_cpu and not tensor.ndim:  # As assignment makes of a number.
        values = [tensor.item()]
    return [torch.full((), value, dtype=tensor.dtype, device="cpu") for value in values]
