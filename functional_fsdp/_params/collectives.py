"""Sums and means over ranks, for metrics and token counts."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from functional_fsdp import _torch
from functional_fsdp._comm.handshake import checksum
from functional_fsdp._comm.host_copier import moved_to
from functional_fsdp._comm.world import CPU, World, latest_world
from functional_fsdp._handle.handle import plain
from functional_fsdp._torch import pytree
from functional_fsdp._torch.dtypes import wide
from functional_fsdp._tracing import grad_tape

from .params import is_params


def all_sum(tree: Any) -> Any:
    """The sum over ranks of each tensor or number in a pytree, as plain tensors. Collective and differentiable.

    The ranks of a tensor-parallel group have the same data, so only the first of each group counts.

    >>> import functional_fsdp as ff
    >>> ff.all_sum({"tokens": 7})
    {'tokens': tensor(7)}
    """
    return _reduce(tree, "all_sum")


def all_mean(tree: Any) -> Any:
    """The mean over ranks of each tensor or number in a pytree, as plain tensors. Collective and differentiable."""
    return _reduce(tree, "all_mean")


def _reduce(tree: Any, name: str) -> Any:
    world = latest_world()
    grad_tape.join(world.engine)
    with world.engine.together():
        # Ranks may have filled a dict in different orders.
        pairs, structure = pytree.tree_flatten_with_path(tree, is_leaf=is_params)
        paths = [pytree.keystr(path) for path, _ in pairs]
        values = [_as_tensor(value, f"{name}'s argument{path}") for path, (_, value) in zip(paths, pairs, strict=True)]
    order = sorted((at for at, value in enumerate(values) if value is not None), key=paths.__getitem__)
    tensors = [value for at in order if (value := values[at]) is not None]
    shapes = [(paths[at], tuple(tensor.shape)) for at, tensor in zip(order, tensors, strict=True)]
    kinds: dict[str, int] = {}  # A rank without batches has a 0 where the others have a float on the device.
    for place, tensor in enumerate(tensors):
        for kind in (str(tensor.dtype), tensor.device.type):
            kinds[kind] = kinds.get(kind, 0) | 1 << place
    kinds = world.engine.check(f"{name} of {len(shapes)} values (names and shapes #{checksum(shapes):08x})", kinds)
    masks = {
        getattr(torch, key.removeprefix("torch.")): bits for key, bits in kinds.items() if key.startswith("torch.")
    }
    agreed = []
    for place, tensor in enumerate(tensors):
        if tensor.is_cpu and kinds.get(world.device.type, 0) >> place & 1:
            tensor = moved_to(world.device, tensor)
        dtypes = (dtype for dtype, mask in masks.items() if mask >> place & 1)
        agreed.append(tensor.to(functools.reduce(torch.promote_types, dtypes)))
    for at, tensor, total in zip(order, agreed, _Sum.apply(world, *agreed) if agreed else (), strict=True):
        result = total / world.data.ranks if name == "all_mean" else total
        values[at] = result.to(tensor.dtype) if tensor.is_floating_point() else result
    return pytree.tree_unflatten(values, structure)


def _as_tensor(value: object, what: str) -> Tensor | None:
    if isinstance(value, DTensor) or is_params(value):
        raise TypeError(f"{what} is sharded, so it is already one value for all ranks")
    if value is None or isinstance(value, Tensor):
        return value if value is None else plain(value)
    try:
        return torch.as_tensor(value, device="cpu")
    except (TypeError, RuntimeError):
        raise TypeError(f"{what} must be a tensor or a number, not {type(value).__name__}") from None


def _wide(dtype: torch.dtype) -> torch.dtype:
    return wide(dtype) if dtype.is_floating_point or dtype.is_complex else torch.int64


class _Sum(torch.autograd.Function):
    """One message for each dtype, widened so that counts do not wrap and halves do not overflow.

    What is on the host is summed there, so that reading the result does not wait for the device.
    """

    @staticmethod
    def forward(ctx: Any, world: World, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.world, totals = world, list(tensors)
        with _torch.plain_mode():
            kinds = [(CPU if tensor.is_cpu else world.device, _wide(tensor.dtype)) for tensor in tensors]
            for kind in dict.fromkeys(kinds):
                places = [place for place, other in enumerate(kinds) if other == kind]
                flat = torch.cat([tensors[place].to(*kind).reshape(-1) for place in places])
                # One sum for all ranks, since a sum for each slice might not give them the same bits.
                world.transport_for(flat).sum(flat.zero_() if world.place.slice else flat)
                for place, part in zip(places, flat.split([tensors[place].numel() for place in places]), strict=True):
                    totals[place] = part.view(tensors[place].shape).to(tensors[place].device, copy=True)
        ctx.mark_non_differentiable(*(total for total, t in zip(totals, tensors, strict=True) if not t.requires_grad))
        return tuple(totals)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        wanted = [grad for grad, needed in zip(grads, ctx.needs_input_grad[1:], strict=True) if needed]
        ctx.world.engine.meet(f"the gradient of a sum over ranks, with shapes {[tuple(g.shape) for g in wanted]}")
        totals = iter(_Sum.apply(ctx.world, *wanted))
        return tuple(next(totals) if needed else None for needed in ctx.needs_input_grad)
