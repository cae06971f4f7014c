"""The norm of a tree of gradients over all ranks, and clipping by it."""

import functools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from functional_fsdp import _torch
from functional_fsdp._comm.host_copier import moved_to
from functional_fsdp._comm.world import World, latest_world, world_on
from functional_fsdp._sharded import Sharded, check_alive, claim, placement_of
from functional_fsdp._torch import pytree
from functional_fsdp._torch.dtypes import wide
from functional_fsdp._tracing import grad_tape

from .local_shard import LocalShard
from .params import Params, is_inexact, is_params
from .sums import SumOverRanks


class Local(NamedTuple):
    """This rank's part of a leaf."""

    tensor: Tensor
    copies: int  # How many ranks have that part.
    placements: object = None  # If it is not the whole.


def global_norm(tree: Any) -> Tensor:
    """The 2-norm of all the floating leaves together, as a plain tensor that is the same on all ranks. Collective.

    A plain tensor counts once, by the mean of its square over the ranks. The norm is differentiable.

    >>> import torch, functional_fsdp as ff
    >>> ff.global_norm(ff.shard(torch.nn.LayerNorm(4), device="cpu").init())
    tensor(2.)
    """
    world = _world_of(tree)
    with world.coordinator.together():
        parts = _local_parts(tree, world)
        squares = {copies: _square(alike, world.device) for copies, alike in _by_copies(parts, world).items()}
    square = _total(world, f"the norm of {len(parts)} leaves", squares)
    if square.requires_grad:  # As for `Tensor.norm`, the gradient at zero is zero.
        norm = torch.where(square == 0, 0.0, torch.where(square == 0, 1.0, square).sqrt())
    else:
        norm = square.sqrt()
    return norm.to(_result_dtype(parts))


def clip_by_global_norm(grads: Any, limit: float | Tensor) -> tuple[Any, Tensor]:
    """Scales gradients so that their norm is at most `limit`, as `clip_grad_norm_` does. Collective.

    Returns the new gradients, and the norm before clipping.

    >>> import torch, functional_fsdp as ff
    >>> ff.clip_by_global_norm([torch.tensor([3.0, 4.0])], 1.0)
    ([tensor([0.6000, 0.8000])], tensor(5.))
    """
    if not isinstance(limit, Tensor | int | float):
        raise TypeError(f"limit must be a number, not {type(limit).__name__}")
    if not isinstance(limit, Tensor) and not limit >= 0:
        raise ValueError(f"limit must not be negative, and is {limit}")
    norm = global_norm(grads)
    return scaled(grads, (limit / (norm + 1e-6)).clamp(max=1.0)), norm


def inner_product(first: Any, second: Any) -> Tensor:
    """For two trees whose leaves are alike in order and in sharding."""
    world = _world_of(first)
    with world.coordinator.together():
        ours = _local_parts(first, world)
        theirs = _local_parts(second, world)
        if [(part.tensor.shape, *part[1:]) for part in ours] != [(part.tensor.shape, *part[1:]) for part in theirs]:
            raise ValueError("the two trees' leaves differ in shape or in sharding")
        others = _by_copies(theirs, world)
        sums = {copies: _dot(alike, others[copies], world.device) for copies, alike in _by_copies(ours, world).items()}
    return _total(world, f"the product of {len(ours)} leaves", sums).to(_result_dtype(ours + theirs))


def scaled(tree: Any, factor: Tensor) -> Any:
    """Each floating leaf times a scalar that is the same on all ranks. Dtypes stay, and so do marks of unused."""

    def of_node(node: Any) -> Any:
        if not isinstance(node, Params):
            return node * moved_to(node.device, factor) if node is not None and is_inexact(node) else node
        local_shards = {
            name: p for name in node if not (p := node._local_shard(name)).is_unused and is_inexact(p.local)
        }
        tensors = [local_shard.tracked() for local_shard in local_shards.values()]
        if factor.requires_grad and torch.is_grad_enabled():
            copies = [node._world.place.copies(node._layout.leaves[name]) for name in local_shards]
            factors = _spread(node._world, factor, sorted({node._world.ranks, *copies}))
            products = [tensor * factors[count] for tensor, count in zip(tensors, copies, strict=True)]
        else:
            products = list(_torch.foreach_mul(tensors, moved_to(node._world.device, factor))) if tensors else []
        triples = zip(local_shards, tensors, products, strict=True)
        return node._replace({name: LocalShard(product.to(old.dtype)) for name, old, product in triples})

    return pytree.tree_map(of_node, tree, is_leaf=is_params)


def sum_over(world: World, tensor: Tensor) -> Tensor:
    """`all_sum` of one tensor, over these ranks."""
    world.coordinator.check("a sum over ranks")
    total: Tensor = SumOverRanks.apply(world, moved_to(world.device, tensor))[0].to(tensor.device)
    return total


def on_any_rank(world: World, flag: Tensor | bool) -> Tensor:
    """Unlike a sum, this hears every rank of a tensor-parallel group. It is on the host if every rank's flag is."""
    count = (flag if isinstance(flag, Tensor) else torch.full((), flag, device="cpu")).reshape(()).bool().float()
    if world.coordinator.check("a flag of any rank", {"device": int(not count.is_cpu)})["device"]:
        count = moved_to(world.device, count)
    world.transport_for(count).sum(count)
    return count > 0


def _world_of(tree: Any) -> World:
    nodes = pytree.tree_leaves(tree, is_leaf=is_params)
    world = next((node._world for node in nodes if isinstance(node, Params)), None)
    world = world or next((world_on(node.device_mesh) for node in nodes if isinstance(node, Sharded)), None)
    world = world or latest_world()
    grad_tape.join(world.coordinator)
    return world


def _local_parts(tree: Any, world: World) -> list[Local]:
    """Of the floating leaves."""
    parts: list[Local] = []
    for node in pytree.tree_leaves(tree, is_leaf=is_params):
        if isinstance(node, Params):
            if node._world is not world:
                raise ValueError("these Params are sharded over different ranks or devices, so take them one at a time")
            for name in node:
                leaf = node._layout.leaves[name]
                placements = placement_of(leaf, world) if leaf.is_split else None
                parts.append(Local(node._local_shard(name).tracked(), world.place.copies(leaf), placements))
        elif isinstance(node, DTensor):
            parts.append(_part_of(node, world))
        elif isinstance(node, Tensor):
            parts.append(Local(moved_to(world.device, node), world.ranks))
        elif node is not None:
            raise TypeError(f"the tree must hold Params and tensors, not {type(node).__name__}")
    return [part for part in parts if is_inexact(part.tensor)]


def _part_of(tensor: DTensor, world: World) -> Local:
    mesh = tensor.device_mesh
    placements = tensor.placements
    if mesh is not world.mesh and not set(mesh.mesh.flatten().tolist()) <= set(world.grid.ranks):
        raise ValueError("these tensors are sharded over different ranks, so take them one at a time")
    if any(placement.is_partial() for placement in placements) or all(p.is_replicate() for p in placements):
        return Local(claim(tensor).full_tensor(), world.ranks)
    check_alive(tensor)
    parts = math.prod(mesh.size(axis) for axis, placement in enumerate(placements) if not placement.is_replicate())
    return Local(DTensor.to_local(tensor), world.ranks // parts, placements)


def _by_copies(parts: list[Local], world: World) -> dict[int, list[Tensor]]:
    counts = sorted({world.ranks, *(part.copies for part in parts)})
    return {copies: [part.tensor.to_dense() for part in parts if part.copies == copies] for copies in counts}


def _result_dtype(parts: list[Local]) -> torch.dtype:
    is_double = any(part.tensor.dtype in (torch.float64, torch.complex128) for part in parts)
    return torch.float64 if is_double else torch.float32


def _square(tensors: list[Tensor], device: torch.device) -> Tensor:
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
        return _dot(tensors, tensors, device)
    total = torch.zeros((), dtype=torch.float64, device=device)
    for dtype in dict.fromkeys(tensor.dtype for tensor in tensors):
        if alike := [tensor for tensor in tensors if tensor.dtype == dtype and tensor.numel()]:
            norms = _torch.foreach_norm(alike, 2, dtype=wide(dtype))
            total += torch.stack(norms).double().square().sum()
    return total


def _dot(first: list[Tensor], second: list[Tensor], device: torch.device) -> Tensor:
    total = torch.zeros((), dtype=torch.float64, device=device)
    for one, other in zip(first, second, strict=True):
        total = total + (one.to(wide(one.dtype)).conj() * other).sum().real
    return total


def _total(world: World, doing: str, sums: dict[int, Tensor]) -> Tensor:
    world.coordinator.check(doing)
    total: Tensor = _Total.apply(world, list(sums), *sums.values())
    return total


def _spread(world: World, scalar: Tensor, copies: list[int]) -> dict[int, Tensor]:
    world.coordinator.meet("the gradient of a norm or of a product")
    return dict(zip(copies, _Spread.apply(world, copies, scalar), strict=True))


class _Total(torch.autograd.Function):
    """One number for all ranks. Each sum is over elements of which there are so many `copies`, and each counts once."""

    @staticmethod
    def forward(ctx: Any, world: World, copies: list[int], *sums: Tensor) -> Tensor:
        ctx.world = world
        ctx.copies = copies
        total = functools.reduce(torch.add, (part / count for part, count in zip(sums, copies, strict=True)))
        world.transport.sum(total)
        return total

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *_spread(ctx.world, grads[0], ctx.copies).values()


class _Spread(torch.autograd.Function):
    """The transpose of `_Total`. The objective is the mean of the ranks' losses, so it takes a mean."""

    @staticmethod
    def forward(ctx: Any, world: World, copies: list[int], scalar: Tensor) -> tuple[Tensor, ...]:
        ctx.world = world
        ctx.copies = copies
        mean = scalar / world.ranks
        world.transport.sum(mean)
        return tuple(mean.clone() for _ in copies)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, _total(ctx.world, "the gradient of a factor", dict(zip(ctx.copies, grads, strict=True)))
