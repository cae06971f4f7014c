"""Above autograd: which results are a rank's own, and where the gradients of those are averaged over the ranks."""

from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from functional_fsdp import _torch
from functional_fsdp._torch.arguments import DIFFERENTIATE, among, differentiate, name_of, swapped, written_by

from . import gradients, unused
from .averaging import averaging
from .operators import may_be_view, tags_of
from .raw import OVERRIDES
from .rule import in_force
from .tensor import Sharded, claim

# What takes only metadata from its other operand.
_UNMIXED = frozenset(
    "to type_as expand_as view_as reshape_as __set__ _has_compatible_shallow_copy_type is_same_size result_type".split()
)
# What acts on the very object that it is given.
_UNTRACKED = frozenset(
    "__set__ __delete__ requires_grad_ retain_grad register_hook register_post_accumulate_grad_hook detach "
    "detach_".split()
)
_QUERIES = frozenset("__get__ __len__ size dim numel stride element_size is_floating_point is_complex".split())
_VIEW_PROPERTIES = {getattr(Tensor, name).__get__ for name in ("data", "T", "mT", "H", "mH", "real", "imag")}


@_torch.never_compiled
def intercept(cls: type, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    if len(types) > 1 and any(hasattr(kind, "_redirects") for kind in types):
        return NotImplemented  # The model's own weight first finds what it stands for.
    kwargs = kwargs or {}
    name = name_of(func)
    if func in DIFFERENTIATE:
        return _claim_all(differentiate(func, _whole, args, kwargs))
    with _torch.no_overrides():
        if name in _QUERIES and func not in _VIEW_PROPERTIES:  # An optimizer makes several for each weight.
            return claim(result) if type(result := func(*args, **kwargs)) is DTensor else result
        if override := OVERRIDES.get(func):
            return override(*args, **kwargs)
        tensors = among(Tensor, args, kwargs)
        ours = [tensor for tensor in tensors if isinstance(tensor, DTensor)]
        is_tracked = torch.is_grad_enabled() and name not in _UNTRACKED and any(t.requires_grad for t in tensors)
        if not (is_tracked or len(ours) < len(tensors)):
            with in_force():
                result = func(*args, **kwargs)
            if name == "where" and len(args) == 3 and not kwargs and any(getattr(t, "_unused", False) for t in ours):
                unused.marked(result, unused.sampled(func, args, {}))  # Below, its number is a tensor on the device.
            return result
        targets = [tensor for tensor in _written(func, args, kwargs) if isinstance(tensor, DTensor)]
        if targets:
            args, kwargs = Sharded._unrounded(func, args, kwargs)
        elif name.startswith("_foreach_") and not is_tracked:
            tensors = _without_plain_rows(args, tensors)
        if targets or not _is_own(name, tensors, ours, is_tracked):
            if is_tracked:
                return _tracked(func, name, args, kwargs, ours, targets)
            with in_force():
                return func(*args, **kwargs)
    return _on_wholes(func, name, args, kwargs)


Sharded.__torch_function__ = classmethod(intercept)  # type: ignore[method-assign, assignment]


def _written(func: Any, args: Any, kwargs: Any) -> list[Tensor]:
    if kwargs.get("inplace") or getattr(func, "__module__", None) == "torch.distributed.distributed_c10d":
        return among(Tensor, args[:1], None)
    return _torch.written_by_schema(func, args, kwargs) or written_by(func, args, kwargs)


def _without_plain_rows(args: Any, tensors: list[Tensor]) -> list[Tensor]:
    """An optimizer's lists may also have a weight that is not sharded, which no sharded one meets."""
    lists = [arg for arg in args if type(arg) in (list, tuple) and arg and isinstance(arg[0], Tensor)]
    rows = [row for row in zip(*lists, strict=False) if among(DTensor, row, None)]
    return [*(arg for arg in args if isinstance(arg, Tensor)), *(t for row in rows for t in row)] if rows else tensors


def _is_own(name: str, tensors: list[Tensor], ours: list[DTensor], is_tracked: bool) -> bool:
    """Plain operands are this rank's own, unless they merely scale a shard. So is noise in a loss, such as dropout."""
    others = [] if name in _UNMIXED else [tensor for tensor in tensors if not isinstance(tensor, DTensor)]
    if others and not (any(t.ndim for t in ours) and not any(t.ndim or t.requires_grad for t in others)):
        return True
    return is_tracked and torch.Tag.nondeterministic_seeded in tags_of(name) and not name.endswith("_like")


def _on_wholes(func: Any, name: str, args: Any, kwargs: Any) -> Any:
    """The result is plain. A write that the function's name does not announce, as of `max_norm`, reaches the shards."""
    wholes: dict[int, tuple[Sharded, Tensor, int]] = {}

    def whole(tensor: Tensor) -> Tensor:
        if isinstance(tensor, DTensor) and id(tensor) not in wholes:
            is_enabled = torch.is_grad_enabled()
            with torch.inference_mode(False), torch.set_grad_enabled(is_enabled):
                value = _whole(tensor)
            wholes[id(tensor)] = claim(tensor), value, _torch.version(value)
        return wholes[id(tensor)][1] if id(tensor) in wholes else tensor

    given, named = swapped(whole, args, kwargs)
    result = func(*given, **named)
    has_statistics = "batch_norm" in name or "instance_norm" in name  # Their writes raise no version.
    for tensor, value, version in wholes.values():
        if _torch.version(value) != version or (has_statistics and not tensor.requires_grad):
            tensor.data.copy_(value.detach().clone())
    return result


def _tracked(func: Any, name: str, args: Any, kwargs: Any, ours: list[DTensor], targets: list[DTensor]) -> Any:
    """A replicated result may be multiplied by a number that differs by rank, so its averaging goes before that.

    A view is left as it is, since it must share its base's memory, and is averaged where it is used.
    """
    is_view = not targets and may_be_view(name)
    is_own = all(map(_is_replicated, targets or ours)) and all(claim(target)._is_own for target in targets)
    if is_own and not is_view:
        spared = set(map(id, targets))
        args, kwargs = swapped(lambda tensor: tensor if id(tensor) in spared else _as_own(tensor), args, kwargs)
    result = gradients.recorded(func, args, kwargs)
    if targets or (is_view and type(result) is not Tensor):  # `.cpu()` may be a view, too.
        for view in among(Sharded, [result], None) if is_view else ():
            view._is_own = all(claim(tensor)._is_own for tensor in ours)
        return result
    if not is_own or is_view:
        return _map_results(lambda tensor: _as_own(tensor, ours[0]) if _is_whole(tensor) else tensor, result)
    for tensor in among(Sharded, [result], None):
        tensor._is_own = True
    return result


def _as_own(tensor: Tensor, like: DTensor | None = None) -> Tensor:
    if not tensor.requires_grad or getattr(tensor, "_is_own", False):
        return tensor
    if not isinstance(tensor, DTensor):
        return tensor if like is None else averaging(tensor, like.device_mesh)
    if not _is_replicated(tensor):
        tensor = gradients.recorded(_replicate, [tensor], {})
    with in_force():
        own = claim(averaging(tensor, tensor.device_mesh))
    own._is_own = own is not tensor or own.device_mesh.size() == 1
    return own


def _replicate(tensor: Sharded) -> Tensor:
    return DTensor.redistribute(tensor, placements=tensor._sharding.replicated(()).placements)


def _map_results(change: Any, result: Any) -> Any:
    if isinstance(result, Tensor):
        return change(result)
    if isinstance(result, tuple | list):  # PyTorch's named results take a list too.
        return type(result)([_map_results(change, item) for item in result])
    return result


def _is_whole(tensor: Tensor) -> bool:
    return not isinstance(tensor, DTensor) or _is_replicated(tensor)


def _is_replicated(tensor: DTensor) -> bool:
    return all(placement.is_replicate() for placement in tensor.placements)


def _whole(tensor: Tensor) -> Tensor:
    return claim(tensor).full_tensor() if isinstance(tensor, DTensor) else tensor


def _claim_all(result: Any) -> Any:
    for tensor in among(DTensor, [result], None):
        claim(tensor)
    return result
