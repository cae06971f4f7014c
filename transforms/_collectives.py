"""Sums and means over ranks, for metrics and token counts."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from functional_fsdp._comm.handshake import checksum
from functional_fsdp._comm.host_copier import moved_to
from functional_fsdp._comm.world import latest_world
from functional_fsdp._handle.handle import plain
from functional_fsdp._params.params import is_params
from functional_fsdp._params.sums import SumOverRanks
from functional_fsdp._torch import pytree
from functional_fsdp._tracing import grad_tape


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
    grad_tape.join(world.coordinator)
    with world.coordinator.together():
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
    kinds = world.coordinator.check(f"{name} of {len(shapes)} values (names and shapes #{checksum(shapes):08x})", kinds)
    masks = {
        getattr(torch, key.removeprefix("torch.")): bits for key, bits in kinds.items() if key.startswith("torch.")
    }
    agreed = []
    for place, tensor in enumerate(tensors):
        if tensor.is_cpu and kinds.get(world.device.type, 0) >> place & 1:
            tensor = moved_to(world.device, tensor)
        dtypes = (dtype for dtype, mask in masks.items() if mask >> place & 1)
        agreed.append(tensor.to(functools.reduce(torch.promote_types, dtypes)))
    for at, tensor, total in zip(order, agreed, SumOverRanks.apply(world, *agreed) if agreed else (), strict=True):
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
