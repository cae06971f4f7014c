"""Edits and views of a sharded tensor that `DTensor` refuses, or gets wrong. They go through the whole tensor.

`DTensor` answers `weight[3]` with a replicated copy, so `weight[3].zero_()` would change nothing. It fills each shard
from the start of the generator's stream, so `weight.normal_()` would give all ranks the same rows. So only
what is known to treat each element alone is left to it.
"""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate, Shard

from . import _internals
from ._arguments import among, name_of, swapped
from ._averaging import copied_along, equalize
from ._grid import share

# Element-wise, or about the tensor and not its values, though PyTorch has no tag that says so.
_UNTAGGED = frozenset(
    "copy_ zero_ fill_ constant_ zeros_ ones_ masked_fill_ multiply_ divide_ subtract_ floor_divide_ detach_ "
    "share_memory_ rename_".split()
)
_RESHAPES = frozenset("view view_as reshape reshape_as flatten unflatten ravel".split())
VIEWS = _RESHAPES | frozenset(
    "__getitem__ select narrow squeeze unsqueeze diagonal chunk split split_with_sizes tensor_split unbind t transpose "
    "permute detach".split()
)


def edit(func: Any, name: str, args: Any, kwargs: Any, targets: list[DTensor]) -> Any:
    """Runs an operation that writes to `targets`. Its plain operands are the same on all ranks."""
    is_enabled = torch.is_grad_enabled() and getattr(func, "__module__", None) != "torch.nn.init"  # It turns that off.
    is_tracked = is_enabled and any(tensor.requires_grad for tensor in among(Tensor, args, kwargs))
    result: Any = targets[0]
    if name == "copy_" and len(args) > 1 and type(args[1]) is Tensor and not is_tracked:
        _keep_rows(targets[0], args[1].expand(targets[0].shape))
    elif not _is_local(name):
        with torch.set_grad_enabled(is_tracked):
            result = _edit_whole(func, name, args, kwargs, targets)
    else:
        given, named = swapped(lambda tensor: _replicated(targets[0], tensor), args, kwargs)
        try:
            result = func(*given, **named)
        except RuntimeError as error:
            if is_tracked or not _is_refusal(error):
                raise
            with torch.no_grad():
                result = _edit_whole(func, name, args, kwargs, targets)
    for target in targets:
        _write_back(target)
    return result


def draw(func: Any, name: str, args: Any, kwargs: Any, like: DTensor) -> Any:
    """Runs a random operation. With one seed on all ranks it gives what it would unsharded. Copies always agree."""
    mesh = like.device_mesh

    def whole(tensor: Tensor) -> Tensor:
        is_unread = name.endswith("_like") and tensor is like
        return torch.empty(like.shape, dtype=like.dtype, device=like.device) if is_unread else _whole(tensor)

    def sharded(tensor: Tensor) -> Tensor:
        placements = like.placements if tensor.shape == like.shape else [Replicate()] * mesh.ndim
        drawn = _shared(tensor.detach(), like).redistribute(placements=placements)
        equalize(drawn, copied_along(drawn))
        return drawn.requires_grad_(tensor.requires_grad)

    given, named = swapped(whole, args, kwargs)
    return swapped(sharded, [func(*given, **named)], {})[0][0]


def is_random(name: str) -> bool:
    return torch.Tag.nondeterministic_seeded in _tags(name)


def view(func: Any, args: Any, kwargs: Any) -> Any:
    """A result that is a copy remembers how it was made, so that a write to it can reach the shards."""
    if not isinstance(base := args[0], DTensor):
        return func(*args, **kwargs)
    if (result := _view_of_shards(func, args, kwargs)) is None:
        whole = DTensor.redistribute(base, placements=[Replicate()] * base.device_mesh.ndim)
        if not _internals.local_of(whole).is_contiguous():  # 2.11 leaves the padding of uneven columns in it.
            whole = whole.clone(memory_format=torch.contiguous_format)  # type: ignore[assignment]
        result = func(whole, *args[1:], **kwargs)
    for place, part in enumerate(among(DTensor, [result], None)):
        is_copy = _internals.local_of(part).untyped_storage() is not _internals.local_of(base).untyped_storage()
        if part is not base and (is_copy or hasattr(base, "_origin")):
            part._origin = func, args, kwargs, place  # type: ignore[attr-defined]
    return result


def _view_of_shards(func: Any, args: Any, kwargs: Any) -> Any:
    """None if it must be taken of the whole. That depends on shapes and placements alone, so all ranks agree."""
    if name_of(func) in _RESHAPES and sum(not placement.is_replicate() for placement in args[0].placements) > 1:
        # `DTensor` checks that each mesh dimension divides the rows, not that both together do.
        given, named = swapped(lambda like: torch.empty(like.shape, dtype=like.dtype, device="meta"), args, kwargs)
        if func(*given, **named).shape != args[0].shape:
            return None
    try:
        result = func(*args, **kwargs)
    except RuntimeError as error:
        if not _is_refusal(error):
            raise
        return None
    is_strided = any(_is_strided(part) for part in among(DTensor, [result], None))
    return None if is_strided and not _is_strided(args[0]) else result


def _is_strided(tensor: DTensor) -> bool:
    return not all(type(p) in (Shard, Replicate) or p.is_partial() for p in tensor.placements)


@functools.cache
def _tags(name: str) -> frozenset[torch.Tag]:
    """Of an operator in all its forms, in place or not."""
    packets: list[Any] = [getattr(torch.ops.aten, form, None) for form in {name, name.removesuffix("_")} if form]
    forms = (getattr(packet, form) for packet in packets if hasattr(packet, "overloads") for form in packet.overloads())
    return frozenset(tag for form in forms for tag in form.tags)


def _is_local(name: str) -> bool:
    """Whether a write gives each element a value that does not depend on where it is."""
    if name in _UNTAGGED or name.startswith(("__i", "_foreach_", "_fused_", "_amp_")):
        return True
    return not is_random(name) and not _tags(name).isdisjoint({torch.Tag.pointwise, torch.Tag.inplace_view})


def _is_refusal(error: RuntimeError) -> bool:
    """It comes from the shapes and placements alone, and so on all ranks."""
    return "Sharding propagation failed" in str(error) or "sharding strategy" in str(error)


def _edit_whole(func: Any, name: str, args: Any, kwargs: Any, targets: list[DTensor]) -> Any:
    """Differentiable, if gradients are enabled."""
    tensors = among(DTensor, args, kwargs)
    wholes = {id(tensor): DTensor.full_tensor(tensor).clone() for tensor in tensors}
    given, named = swapped(lambda tensor: wholes.get(id(tensor), tensor), args, kwargs)
    result = func(*given, **named)
    # An operation without tags may be random too, and ranks may have different seeds.
    may_differ = is_random(name) or not all(p.is_replicate() for tensor in tensors for p in tensor.placements)
    for target in targets:
        if (whole := wholes[id(target)]).shape != target.shape:
            raise RuntimeError(f"{name} cannot resize a sharded tensor, from {target.shape} to {whole.shape}")
        if whole.requires_grad:
            target.copy_(_shared(whole, target).redistribute(placements=target.placements))
        else:
            _keep_rows(target, whole)
        equalize(target, copied_along(target) if may_differ else ())
    originals = {id(wholes[id(target)]): target for target in targets}
    return swapped(lambda tensor: originals.get(id(tensor), tensor), [result], {})[0][0]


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
    if any(type(placement) not in (Shard, Replicate) for placement in target.placements):
        whole = _internals.local_of(_shared(whole.detach(), target).redistribute(placements=target.placements))
    else:  # Without moving the whole to the device.
        for axis, placement in enumerate(target.placements):
            if isinstance(placement, Shard) and mesh.size(axis) > 1:
                span = share(whole.shape[placement.dim], mesh.get_local_rank(axis), mesh.size(axis))
                whole = whole.narrow(placement.dim, span.start, span.stop - span.start)
    with torch.no_grad():
        _internals.local_of(target).copy_(whole)
    if not target.is_inference():
        torch.autograd.graph.increment_version(target)


def _replicated(like: DTensor, tensor: Tensor) -> Tensor:
    if isinstance(tensor, DTensor) or tensor.ndim == 0:
        return tensor
    return _shared(tensor if type(tensor) is Tensor else tensor.clone(), like)


def _shared(tensor: Tensor, like: DTensor) -> DTensor:
    mesh = like.device_mesh
    return DTensor.from_local(tensor.to(mesh.device_type), mesh, [Replicate()] * mesh.ndim)
