"""How a leaf of Params lies on the mesh."""

import functools
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard

from functional_fsdp._layout.grid import Axis
from functional_fsdp._layout.leaves import Leaf

from .sharding import sharding_of
from .tensor import Sharded, claim, make

if TYPE_CHECKING:
    from functional_fsdp._comm.world import World


def placement_of(leaf: Leaf, world: "World") -> tuple[Placement, ...]:
    return _placements(leaf.is_split, leaf.cut, world.axes)


@functools.cache
def _placements(is_split: bool, cut: int | None, axes: tuple[Axis, ...]) -> tuple[Placement, ...]:
    dims = {Axis.REPLICA: None, Axis.SLICE: cut, Axis.SHARD: 0 if is_split else None}
    return tuple(Replicate() if (dim := dims[axis]) is None else Shard(dim) for axis in axes)


def leaf_of(tensor: DTensor, name: str, world: "World") -> Leaf:
    """The weight that is sharded most like a `DTensor` on the world's mesh."""
    placement = dict(zip(world.axes, tensor.placements, strict=True)).get(Axis.SLICE)
    cut = placement.dim if isinstance(placement, Shard) else None
    return Leaf((name,), tuple(tensor.shape), is_weight=True, cut=cut)


def wrap(local: Tensor, leaf: Leaf, world: "World") -> Sharded:
    sharding = sharding_of(world.mesh, placement_of(leaf, world), leaf.shape)
    if local.requires_grad:
        with torch.inference_mode(False), torch.enable_grad():
            whole = {"shape": sharding.shape, "stride": sharding.strides}
            return claim(DTensor.from_local(local, world.mesh, sharding.placements, **whole))  # type: ignore[arg-type]
    with torch.inference_mode(local.is_inference()):
        return make(local, sharding)
