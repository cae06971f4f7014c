"""Copies a framework's checkpoint, of any structure, with whole tensors in place of the sharded ones."""

import copy
import io
import pickle
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from functional_fsdp import _torch
from functional_fsdp._optim.nested import find_in_state, is_wrapper, map_plain_tensors, parts_of

from .adopter import pause_all
from .parameter import AdoptedParameter

T = TypeVar("T")


def gathered(value: T, keep: bool) -> T | None:
    """A copy with whole CPU tensors, or None on a rank that does not `keep` it. Collective.

    It reaches whatever pickling would, so the result can be saved by one rank. Tied weights stay tied.
    """
    pause_all()
    finder = _TensorFinder(io.BytesIO())
    finder.dump(value)
    wholes: dict[tuple[object, ...], Tensor] = {}

    def whole(tensor: Tensor) -> Tensor:
        shard = tensor._shard if isinstance(tensor, AdoptedParameter) else tensor
        if not isinstance(shard, DTensor):
            return tensor
        local = _torch.local_of(shard)
        # An address would not do: all empty shards share one, and the ranks would gather different things.
        key = id(local.untyped_storage()), local.storage_offset(), shard.shape, shard.stride(), shard.dtype
        if key not in wholes:
            with torch.no_grad():
                wholes[key] = shard.full_tensor().detach().to("cpu" if keep else "meta", copy=True)
        return nn.Parameter(wholes[key], shard.requires_grad) if isinstance(tensor, nn.Parameter) else wholes[key]

    def part(tensor: Tensor) -> Tensor:
        return whole(tensor).to("cpu" if keep else "meta")

    copies = {
        number: map_plain_tensors(part, tensor) if _has_sharded_parts(tensor) else whole(tensor)
        for number, tensor in finder.tensors.items()
    }
    return copy.deepcopy(value, copies) if keep else None


def _has_sharded_parts(tensor: Tensor) -> bool:
    return is_wrapper(tensor) and bool(find_in_state(parts_of(tensor), DTensor))


class _TensorFinder(pickle.Pickler):
    """Collects the tensors that pickling an object would reach, by id, without writing their data."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.tensors: dict[int, Tensor] = {}

    def persistent_id(self, value: object) -> int | None:
        if not isinstance(value, Tensor):
            return None
        self.tensors[id(value)] = value
        return id(value)
