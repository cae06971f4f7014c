"""The private calls that `jit` needs to flatten its arguments, and to watch the operations of a capture."""

import contextlib
import functools
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.distributed.tensor._dtensor_spec import DTensorSpec as DTensorSpec

from .typedefs import Func, OpOverload


def spec_of(tensor: DTensor) -> DTensorSpec:
    """All of a `DTensor` but its values, as `make_dtensor` takes it."""
    return tensor._spec


def has_memory(tensor: Tensor) -> bool:
    """Whether a tensor is dense and has an address. Autograd makes zeros that have a storage without one."""
    return tensor.layout is torch.strided and not tensor._is_zerotensor()


@functools.cache
def composite_kernel(op: OpOverload) -> Func | None:
    """What an operator without a kernel of its own runs, else None.

    `op.decompose` would prefer a slower one in Python.
    """
    has = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, op.name())
    if not torch._C._dispatch_has_kernel(op.name()) or any(map(has, ("CPU", "CUDA", "CompositeExplicitAutograd"))):
        return None
    key = torch.DispatchKey.CompositeImplicitAutograd
    return functools.partial(op._op_dk, key) if has(key) else None


@contextlib.contextmanager
def visible_uploads() -> Iterator[None]:
    """Makes `torch.tensor(data, device=...)` show its copy to the device to a dispatch mode."""
    before = torch._C._only_lift_cpu_tensors()
    torch._C._set_only_lift_cpu_tensors(True)
    try:
        yield
    finally:
        torch._C._set_only_lift_cpu_tensors(before)
