"""Edits and views of a sharded tensor that `DTensor` refuses, or gets wrong. They go through the whole tensor.

`DTensor` answers `weight[3]` with a replicated copy, so `weight[3].zero_()` would change nothing. It fills each shard
from the start of the generator's stream, so `weight.normal_()` would give all ranks the same rows.
"""

from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate

from . import _internals
from ._arguments import among, swapped

_BY_POSITION = frozenset(
    "__setitem__ index_put_ index_fill_ index_copy_ index_add_ scatter_ scatter_add_ put_ masked_scatter_ tril_ triu_ "
    "fill_diagonal_ eye normal_ uniform_ bernoulli_ exponential_ geometric_ cauchy_ log_normal_ random_ "
    "kaiming_uniform_".split()
)
VIEWS = frozenset(
    "__getitem__ select narrow view view_as reshape reshape_as flatten unflatten ravel squeeze unsqueeze diagonal "
    "chunk split split_with_sizes tensor_split unbind t transpose permute detach".split()
)


def edit(func: Any, name: str, args: Any, kwargs: Any, targets: list[DTensor]) -> Any:
    """Runs an operation that writes to `targets`. Its plain operands are the same on all ranks."""
    is_enabled = torch.is_grad_enabled() and getattr(func, "__module__", None) != "torch.nn.init"  # It turns that off.
    is_tracked = is_enabled and any(tensor.requires_grad for tensor in among(Tensor, args, kwargs))
    result: Any = None if name == "__setitem__" else targets[0]
    if name == "copy_" and len(args) > 1 and type(args[1]) is Tensor and not is_tracked:
        _keep_rows(targets[0], args[1].expand(targets[0].shape))
    elif name in _BY_POSITION and not is_tracked:
        _edit_whole(func, args, kwargs, targets)
    else:
        given, named = swapped(lambda tensor: _replicated(targets[0], tensor), args, kwargs)
        try:
            result = func(*given, **named)
        except RuntimeError as error:
            if is_tracked or not _is_refusal(error):
                raise
            _edit_whole(func, args, kwargs, targets)
    for target in targets:
        _write_back(target)
    return result


def view(func: Any, args: Any, kwargs: Any) -> Any:
    """A result that is a copy remembers how it was made, so that a write to it can reach the shards."""
    base = args[0]
    try:
        result = func(*args, **kwargs)
    except RuntimeError as error:
        if not isinstance(base, DTensor) or not _is_refusal(error):
            raise
        result = func(DTensor.redistribute(base, placements=[Replicate()] * base.device_mesh.ndim), *args[1:], **kwargs)
    for place, part in enumerate(among(DTensor, [result], None) if isinstance(base, DTensor) else ()):
        is_copy = part.placements[0].is_replicate() and not base.placements[0].is_replicate()
        if part is not base and (is_copy or hasattr(base, "_origin")):
            part._origin = func, args, kwargs, place  # type: ignore[attr-defined]
    return result


def _is_refusal(error: RuntimeError) -> bool:
    """It comes from the shapes and placements alone, and so on all ranks."""
    return "Sharding propagation failed" in str(error) or "sharding strategy" in str(error)


def _edit_whole(func: Any, args: Any, kwargs: Any, targets: list[DTensor]) -> None:
    wholes = {id(tensor): _whole(tensor) for tensor in among(DTensor, args, kwargs)}
    given, named = swapped(lambda tensor: wholes.get(id(tensor), tensor), args, kwargs)
    func(*given, **named)
    for target in targets:
        _keep_rows(target, wholes[id(target)])


def _write_back(part: DTensor) -> None:
    while origin := getattr(part, "_origin", None):
        func, args, kwargs, place = origin
        given, named = swapped(_whole, args, kwargs)
        among(Tensor, [func(*given, **named)], None)[place].copy_(_whole(part))
        _keep_rows(part := args[0], given[0])


def _whole(tensor: Any) -> Tensor:
    whole: Tensor = DTensor.full_tensor(tensor).detach().clone() if isinstance(tensor, DTensor) else tensor
    return whole


def _keep_rows(target: DTensor, whole: Tensor) -> None:
    mesh = target.device_mesh
    for axis, placement in enumerate(target.placements):
        if placement.is_shard() and mesh.size(axis) > 1:
            size, dim = mesh.size(axis), placement.dim  # type: ignore[attr-defined]
            step = -(-whole.shape[dim] // size)
            start = min(step * mesh.get_local_rank(axis), whole.shape[dim])
            whole = whole.narrow(dim, start, min(step, whole.shape[dim] - start))
    with torch.no_grad():
        _internals.local_of(target).copy_(whole)
    if not target.is_inference():
        torch.autograd.graph.increment_version(target)


def _replicated(like: DTensor, tensor: Tensor) -> Tensor:
    if isinstance(tensor, DTensor) or tensor.ndim == 0:
        return tensor
    mesh, values = like.device_mesh, tensor if type(tensor) is Tensor else tensor.clone()
    return DTensor.from_local(values.to(mesh.device_type), mesh, [Replicate()] * mesh.ndim)
