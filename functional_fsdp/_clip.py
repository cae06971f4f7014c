"""The norm of a tree of gradients over all ranks, and clipping by it."""

from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from . import _internals, _tape
from ._collectives import _Sum
from ._internals import pytree
from ._params import Params, is_inexact, is_params
from ._piece import Piece
from ._sharded import claim
from ._world import World, latest_world


def global_norm(tree: Any) -> Tensor:
    """The 2-norm of all the floating leaves together, as a plain tensor that is the same on all ranks. Collective.

    A plain tensor counts once, by the mean of its square over the ranks. The norm is differentiable.

    >>> import torch, functional_fsdp as ff
    >>> ff.global_norm(ff.shard(torch.nn.LayerNorm(4), device="cpu").init())
    tensor(2.)
    """
    world = _world_of(tree)
    with world.engine.together():
        split, copied = _local_tensors(tree, world)
        squares = _square(split, world.device), _square(copied, world.device)
    square = _total(world, f"the norm of {len(split) + len(copied)} leaves", *squares)
    if square.requires_grad:  # As for `Tensor.norm`, the gradient at zero is zero.
        norm = torch.where(square == 0, 0.0, torch.where(square == 0, 1.0, square).sqrt())
    else:
        norm = square.sqrt()
    return norm.to(_result_dtype(split + copied))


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
    with world.engine.together():
        ours, theirs = _local_tensors(first, world), _local_tensors(second, world)
        if [[t.shape for t in kind] for kind in ours] != [[t.shape for t in kind] for kind in theirs]:
            raise ValueError("the two trees' leaves differ in shape or in sharding")
        sums = [_dot(one, other, world.device) for one, other in zip(ours, theirs, strict=True)]
    total = _total(world, f"the product of {sum(map(len, ours))} leaves", *sums)
    return total.to(_result_dtype([*ours[0], *ours[1], *theirs[0], *theirs[1]]))


def scaled(tree: Any, factor: Tensor) -> Any:
    """Each floating leaf times a scalar that is the same on all ranks. Dtypes stay, and so do marks of unused."""

    def of_node(node: Any) -> Any:
        if not isinstance(node, Params):
            return node * factor.to(node.device) if node is not None and is_inexact(node) else node
        pieces = {name: p for name in node if not (p := node._piece(name)).is_unused and is_inexact(p.local)}
        tensors = [piece.tracked() for piece in pieces.values()]
        if factor.requires_grad and torch.is_grad_enabled():
            for_split, for_copied = _spread(node._world, factor)
            factors = [for_split if node._layout.leaves[name].is_split else for_copied for name in pieces]
            products = [tensor * one for tensor, one in zip(tensors, factors, strict=True)]
        else:
            products = list(_internals.foreach_mul(tensors, factor.to(node._world.device))) if tensors else []
        triples = zip(pieces, tensors, products, strict=True)
        return node._replace({name: Piece(product.to(old.dtype)) for name, old, product in triples})

    return pytree.tree_map(of_node, tree, is_leaf=is_params)


def sum_over(world: World, tensor: Tensor) -> Tensor:
    """`all_sum` of one tensor, over these ranks."""
    world.engine.check("a sum over ranks")
    total: Tensor = _Sum.apply(world, tensor)[0]
    return total


def _world_of(tree: Any) -> World:
    nodes = pytree.tree_leaves(tree, is_leaf=is_params)
    world = next((node._world for node in nodes if isinstance(node, Params)), None) or latest_world()
    _tape.join(world.engine)
    return world


def _local_tensors(tree: Any, world: World) -> tuple[list[Tensor], list[Tensor]]:
    """This rank's floating tensors: those that are split among the ranks, and those that each rank has whole."""
    split: list[Tensor] = []
    copied: list[Tensor] = []
    for node in pytree.tree_leaves(tree, is_leaf=is_params):
        if isinstance(node, Params):
            if node._world is not world:
                raise ValueError("these Params are sharded over different ranks or devices, so take them one at a time")
            for name in node:
                (split if node._layout.leaves[name].is_split else copied).append(node._piece(name).tracked())
        elif isinstance(node, DTensor) and all(placement.is_shard() for placement in node.placements):
            split.append(claim(node).to_local())
        elif isinstance(node, Tensor):
            copied.append(claim(node).full_tensor() if isinstance(node, DTensor) else node.to(world.device))
        elif node is not None:
            raise TypeError(f"the tree must hold Params and tensors, not {type(node).__name__}")
    return [t.to_dense() for t in split if is_inexact(t)], [t.to_dense() for t in copied if is_inexact(t)]


def _result_dtype(tensors: list[Tensor]) -> torch.dtype:
    return torch.float64 if any(t.dtype in (torch.float64, torch.complex128) for t in tensors) else torch.float32


def _square(tensors: list[Tensor], device: torch.device) -> Tensor:
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
        return _dot(tensors, tensors, device)
    total = torch.zeros((), dtype=torch.float64, device=device)
    for dtype in dict.fromkeys(tensor.dtype for tensor in tensors):
        if alike := [tensor for tensor in tensors if tensor.dtype == dtype and tensor.numel()]:
            norms = _internals.foreach_norm(alike, 2, dtype=torch.promote_types(dtype, torch.float32))
            total += torch.stack(norms).double().square().sum()
    return total


def _dot(first: list[Tensor], second: list[Tensor], device: torch.device) -> Tensor:
    total = torch.zeros((), dtype=torch.float64, device=device)
    for one, other in zip(first, second, strict=True):
        total = total + (one.to(torch.promote_types(one.dtype, torch.float32)).conj() * other).sum().real
    return total


def _total(world: World, doing: str, split: Tensor, copied: Tensor) -> Tensor:
    world.engine.check(doing)
    total: Tensor = _Total.apply(world, split, copied)
    return total


def _spread(world: World, scalar: Tensor) -> tuple[Tensor, Tensor]:
    world.engine.meet("the gradient of a norm or of a product")
    pair: tuple[Tensor, Tensor] = _Spread.apply(world, scalar)
    return pair


class _Total(torch.autograd.Function):
    """One number for all ranks, from each rank's sum over its rows and its sum over the leaves that it has whole."""

    @staticmethod
    def forward(ctx: Any, world: World, split: Tensor, copied: Tensor) -> Tensor:
        ctx.world, total = world, split + copied / world.ranks
        world.transport.sum(total)
        return total

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return None, *_spread(ctx.world, grads[0])


class _Spread(torch.autograd.Function):
    """The transpose of `_Total`. The objective is the mean of the ranks' losses, so it takes a mean."""

    @staticmethod
    def forward(ctx: Any, world: World, scalar: Tensor) -> tuple[Tensor, Tensor]:
        ctx.world, mean = world, scalar / world.ranks
        world.transport.sum(mean)
        return mean, mean.clone()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return None, _total(ctx.world, "the gradient of a factor", *grads)
