"""Sums and means over ranks, for metrics and token counts."""

import functools

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from functional_fsdp._comm.handshake import checksum
from functional_fsdp._comm.world import World, latest_world
from functional_fsdp._handle.handle import plain
from functional_fsdp._params.params import is_params
from functional_fsdp._params.sums import SumOverRanks
from functional_fsdp._streams.host_copier import moved_to
from functional_fsdp._torch import pytree
from functional_fsdp._torch.pytree import PyTree
from functional_fsdp._tracing import grad_tape


def all_sum(tree: PyTree) -> PyTree:
    """Sums each tensor or number in a pytree over ranks, into plain tensors. Collective and differentiable.

    The ranks are those of the model that was sharded last. The ranks of a tensor-parallel group have the same
    data, so only the first of each counts. A result is on the GPU if any rank's value is. Python numbers are
    added on the host, with no wait for the GPU.

    Examples:
        >>> import functional_fsdp as ff
        >>> ff.all_sum({"tokens": 7})
        {'tokens': tensor(7)}
    """
    return _reduce(tree, "all_sum")


def all_mean(tree: PyTree) -> PyTree:
    """Is `all_sum` divided by the number of ranks that count. Collective and differentiable."""
    return _reduce(tree, "all_mean")


def _reduce(tree: PyTree, name: str) -> PyTree:
    world = latest_world()
    grad_tape.join(world.coordinator)
    with world.coordinator.together():
        # Ranks may have filled a dict in different orders.
        pairs, structure = pytree.tree_flatten_with_path(tree, is_leaf=is_params)
        paths = [pytree.keystr(path) for path, _ in pairs]
        values = [_as_tensor(value, f"{name}'s argument{path}") for path, (_, value) in zip(paths, pairs, strict=True)]
    order = sorted((index for index, value in enumerate(values) if value is not None), key=paths.__getitem__)
    tensors = [value for index in order if (value := values[index]) is not None]
    shapes = [(paths[index], tuple(tensor.shape)) for index, tensor in zip(order, tensors, strict=True)]
    label = f"{name} of {len(shapes)} values (names and shapes #{checksum(shapes):08x})"
    agreed = _with_common_types(tensors, label, world)
    totals = SumOverRanks.apply(world, *agreed) if agreed else ()
    for index, tensor, total in zip(order, agreed, totals, strict=True):
        result = total / world.data.ranks if name == "all_mean" else total
        values[index] = result.to(tensor.dtype) if tensor.is_floating_point() else result
    return pytree.tree_unflatten(values, structure)


def _with_common_types(tensors: list[Tensor], label: str, world: World) -> list[Tensor]:
    """Each tensor in a dtype and on a device that all ranks agree on, by a handshake with this label.

    A rank without batches may have an integer 0 where the others have a float on the device.
    """
    kinds: dict[str, int] = {}  # For each dtype and type of device, a bit for each tensor that has it.
    for index, tensor in enumerate(tensors):
        for kind in (str(tensor.dtype), tensor.device.type):
            kinds[kind] = kinds.get(kind, 0) | 1 << index
    kinds = world.coordinator.meet_unless_promised(label, kinds)
    masks = {
        getattr(torch, key.removeprefix("torch.")): bits for key, bits in kinds.items() if key.startswith("torch.")
    }
    agreed = []
    for index, tensor in enumerate(tensors):
        if tensor.is_cpu and kinds.get(world.device.type, 0) >> index & 1:
            tensor = moved_to(world.device, tensor)
        dtypes = (dtype for dtype, mask in masks.items() if mask >> index & 1)
        agreed.append(tensor.to(functools.reduce(torch.promote_types, dtypes)))
    return agreed


def _as_tensor(value: object, what: str) -> Tensor | None:
    if isinstance(value, DTensor) or is_params(value):
        raise TypeError(f"{what} is sharded, so it is already one value for all ranks")
    if value is None or isinstance(value, Tensor):
        return value if value is None else plain(value)
    try:
        return torch.as_tensor(value, device="cpu")
    except (TypeError, RuntimeError):
        raise TypeError(f"{what} must be a tensor or a number, not {type(value).__name__}") from None
