"""Element-wise operators, alone or over lists, run on this rank's part of each operand."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from functional_fsdp._torch.arguments import among, swapped

from . import unused
from .operators import Operator
from .sharding import Sharding
from .tensor import Sharded, current, gathered, make, note_write


def run(op: Operator, args: Any, kwargs: Any) -> Any:
    """NotImplemented if a rank cannot compute its part of the result, or must write more than that."""
    lists = [arg for arg in args if type(arg) is list and arg and isinstance(arg[0], Tensor)] if op.takes_lists else []
    written = op.written(args, kwargs)
    if lists:
        if any(len(tensors) != len(lists[0]) for tensors in lists):
            return NotImplemented
        rows: list[Sequence[Tensor]] = list(zip(*lists, strict=True))
        targets = [written[at :: len(rows)] for at in range(len(rows))]
    else:
        rows = [among(Tensor, args, kwargs)]
        targets = [written]
    leads = [_lead(row, mine) for row, mine in zip(rows, targets, strict=True)]
    if NotImplemented in leads or (not lists and _leaves_the_mesh(kwargs, leads[0])):
        return NotImplemented
    if lists:
        given = [_parts(arg, leads) for arg in args]
        named = {key: _parts(arg, leads) for key, arg in kwargs.items()}
    else:
        given, named = swapped(lambda tensor: _part(tensor, leads[0]), args, kwargs)
    constants = unused.constants(op, rows, args, kwargs)
    result = op.func(*given, **named)
    for at, mine in enumerate(targets if written else ()):
        for target in mine if leads[at] else ():
            note_write(target)  # type: ignore[arg-type]
            unused.keep_if_equal(target, constants.get(at))  # type: ignore[arg-type]
    if written:
        return None if result is None else written[0] if isinstance(result, Tensor) else tuple(written)
    if isinstance(result, Tensor):
        return _made(result, leads[0], constants.get(0))
    return [_made(local, leads[at if lists else 0], constants.get(at)) for at, local in enumerate(result)]


def _lead(operands: Sequence[Tensor], targets: Sequence[Tensor]) -> Any:
    """The result's sharding, which is that of an operand. None if all are plain, and NotImplemented if none fits."""
    shardings = [tensor._sharding if isinstance(tensor, Sharded) else None for tensor in operands]
    first = shardings[0]
    if (
        first is not None
        and shardings[-1] is None
        and not operands[-1].ndim
        and all(operands[-1] is not target for target in targets)
    ):
        shardings.pop()  # A number, such as a fused step's count.
    if first is not None and first.is_regular and all(sharding is first for sharding in shardings):
        return first
    shapes = {tensor.shape for tensor in operands if tensor.ndim}
    shape = torch.broadcast_shapes(*shapes) if len(shapes) > 1 else next(iter(shapes), torch.Size())
    known = [sharding for sharding in shardings if sharding is not None]
    if not known:
        return None
    if targets:
        lead = getattr(targets[0], "_sharding", None)
        is_aligned = all(getattr(target, "_sharding", None) is lead for target in targets)
        return lead if lead and is_aligned and lead.is_regular and lead.shape == shape else NotImplemented
    if all(sharding.is_replicated for sharding in known):
        return known[0].replicated(shape)
    return next((sharding for sharding in known if sharding.is_split and sharding.shape == shape), NotImplemented)


def _leaves_the_mesh(kwargs: Any, lead: Sharding) -> bool:
    """As `.cpu()` does. The mesh's group could not gather such rows."""
    device = kwargs.get("device")
    layout = kwargs.get("layout")
    return (device is not None and device.type not in (lead.mesh.device_type, "meta")) or layout not in (
        None,
        torch.strided,
    )


def _parts(arg: Any, leads: list[Any]) -> Any:
    if type(arg) is list and arg and isinstance(arg[0], Tensor):
        return list(map(_part, arg, leads))
    return gathered(arg) if isinstance(arg, Tensor) else arg


def _part(tensor: Tensor, lead: Sharding | None) -> Tensor:
    if lead is None:
        return tensor
    if isinstance(tensor, Sharded) and (tensor._sharding is lead or _broadcasts_in_place(tensor._sharding, lead)):
        return current(tensor)
    return lead.part(gathered(tensor))


def _broadcasts_in_place(operand: Sharding, lead: Sharding) -> bool:
    """As the norms of a weight's rows do against the weight."""
    shift = len(lead.shape) - len(operand.shape)
    if not (operand.is_split and operand.mesh == lead.mesh):
        return False
    is_cut_alike = {axis: dim + shift for axis, dim in operand.dims.items()} == lead.dims
    return is_cut_alike and all(operand.shape[dim] == lead.shape[dim + shift] for dim in operand.spans)


def _made(local: Tensor, lead: Sharding | None, constant: complex | None) -> Tensor:
    if lead is None:
        return local
    return unused.marked(make(local.contiguous() if lead.is_split else local, lead), constant)
