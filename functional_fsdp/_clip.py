"""The norm of a tree of gradients over all ranks, and clipping by it."""

from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from . import _internals
from ._internals import pytree
from ._params import Params, is_params
from ._piece import Piece
from ._world import latest_world


def global_norm(tree: Any) -> Tensor:
    """The 2-norm of all the leaves together, as a plain tensor that is the same on all ranks. Collective.

    A plain tensor counts once, by the mean of its square over the ranks.
    """
    nodes = [node for node in pytree.tree_leaves(tree, is_leaf=is_params) if node is not None]
    world = next((node._world for node in nodes if isinstance(node, Params)), None) or latest_world()
    split: list[Tensor] = []
    copied: list[Tensor] = []
    with world.engine.together():
        for node in nodes:
            if isinstance(node, Params):
                for name in node:
                    (split if node._layout.leaves[name].is_split else copied).append(node._piece(name).local)
            elif isinstance(node, DTensor) and any(placement.is_shard() for placement in node.placements):
                split.append(_internals.local_of(node))
            elif isinstance(node, Tensor):
                copied.append(node.full_tensor() if isinstance(node, DTensor) else node.to(world.device))
            else:
                raise TypeError(f"a norm is taken of Params and tensors, not of {type(node).__name__}")
    world.engine.meet(f"the norm of {len(split) + len(copied)} leaves")
    with _internals.plain_mode():
        square = _square(split, world.device) + _square(copied, world.device) / world.ranks
        world.transport.sum(square)
        is_double = any(tensor.dtype in (torch.float64, torch.complex128) for tensor in (*split, *copied))
        return square.sqrt().to(torch.float64 if is_double else torch.float32)


def clip_by_global_norm(grads: Any, limit: float | Tensor) -> tuple[Any, Tensor]:
    """Scales gradients so that their norm is at most `limit`, as `clip_grad_norm_` does. Collective.

    Returns the new gradients, and the norm before clipping.

    >>> import torch, functional_fsdp as ff
    >>> ff.clip_by_global_norm([torch.tensor([3.0, 4.0])], 1.0)
    ([tensor([0.6000, 0.8000])], tensor(5.))
    """
    if not isinstance(limit, Tensor) and not limit >= 0:
        raise ValueError(f"limit must not be negative, and is {limit}")
    norm = global_norm(grads)
    scale = (limit / (norm + 1e-6)).clamp(max=1.0)
    return pytree.tree_map(lambda node: _scaled(node, scale), grads, is_leaf=is_params), norm


def _scaled(node: Any, scale: Tensor) -> Any:
    if not isinstance(node, Params):
        return None if node is None else node * scale.to(node.device)
    pieces = {name: piece for name in node if not (piece := node._piece(name)).is_unused}
    scaled = _internals.foreach_mul([piece.tracked() for piece in pieces.values()], scale) if pieces else []
    pairs = zip(pieces.items(), scaled, strict=True)
    return node._replace({name: Piece(local.to(piece.local.dtype)) for (name, piece), local in pairs})


def _square(tensors: list[Tensor], device: torch.device) -> Tensor:
    total = torch.zeros((), dtype=torch.float64, device=device)
    for dtype in dict.fromkeys(tensor.dtype for tensor in tensors):
        alike = [tensor.to_dense() for tensor in tensors if tensor.dtype == dtype and tensor.numel()]
        if alike and (dtype.is_floating_point or dtype.is_complex):
            norms = _internals.foreach_norm(alike, 2, dtype=torch.promote_types(dtype, torch.float32))
            total += torch.stack(norms).double().square().sum()
    return total
