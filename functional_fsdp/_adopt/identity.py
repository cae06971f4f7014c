"""Tells which entries of a state dict are one tensor."""

from torch import Tensor
from torch.distributed.tensor import DTensor

from functional_fsdp import _torch
from functional_fsdp._handle.handle import Handle


def identity_of(tensor: Tensor) -> tuple[object, ...]:
    """Equal for the aliases of a tensor or a handle. An address would not do, since all empty shards share one."""
    memory = _torch.local_of(tensor) if isinstance(tensor, DTensor) else tensor
    owner = memory._source if isinstance(memory, Handle) else memory.untyped_storage()
    return id(owner), memory.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype
