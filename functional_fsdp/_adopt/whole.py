"""A checkpoint of any shape, with whole tensors in place of the sharded ones."""

import copy
import io
import pickle
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from .. import _internals
from .adopter import pause_all
from .parameter import Adoptee

T = TypeVar("T")


def gathered(value: T, keep: bool) -> T | None:
    """A copy with whole CPU tensors, or None on a rank that does not `keep` it. Collective.

    It reaches whatever pickling would, so the result can be saved by one rank. Tied weights stay tied.
    """
    pause_all()
    finder = _TensorFinder(io.BytesIO())
    finder.dump(value)
    copies: dict[int, Any] = {}
    wholes: dict[tuple[Any, ...], Tensor] = {}
    for tensor in finder.tensors.values():
        shard = tensor._shard if isinstance(tensor, Adoptee) else tensor
        if not isinstance(shard, DTensor):
            copies[id(tensor)] = tensor
            continue
        local = _internals.local_of(shard)
        # An address would not do: all empty shards share one, and the ranks would gather different things.
        place = id(local.untyped_storage()), local.storage_offset(), shard.shape, shard.stride(), shard.dtype
        if place not in wholes:
            with torch.no_grad():
                wholes[place] = shard.full_tensor().detach().to("cpu" if keep else "meta", copy=True)
        is_weight = isinstance(tensor, nn.Parameter)
        copies[id(tensor)] = nn.Parameter(wholes[place], shard.requires_grad) if is_weight else wholes[place]
    return copy.deepcopy(value, copies) if keep else None


class _TensorFinder(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.tensors: dict[int, Any] = {}

    def persistent_id(self, value: object) -> int | None:
        if not isinstance(value, Tensor):
            return None
        self.tensors[id(value)] = value
        return id(value)
