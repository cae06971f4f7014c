"""While a call is bound, the model's own tensors lead to the call's, by whatever path the code reaches them.

A list of weights made in `__init__`, a closure or a default argument all bypass the module's slot. For as long as
the call runs, such a tensor has a class that redirects every operation.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from functional_fsdp import _torch
from functional_fsdp._layout.leaves import byte_range
from functional_fsdp._torch.arguments import among, swapped

from . import recompute

StandIn = Tensor | Callable[[], Tensor]
_stand_ins: list[Mapping[int, StandIn]] = []


@contextlib.contextmanager
def redirected(tensors: Sequence[Tensor], stand_ins: Mapping[int, StandIn]) -> Iterator[None]:
    classes = list(map(type, tensors))
    _stand_ins.append(stand_ins)
    try:
        for tensor, cls in zip(tensors, classes, strict=True):
            tensor.__class__ = _redirecting(cls)
        yield
    finally:
        for tensor, cls in zip(reversed(tensors), reversed(classes), strict=True):
            tensor.__class__ = cls
        del _stand_ins[next(at for at, table in enumerate(_stand_ins) if table is stand_ins)]


def is_redirected(tensor: Tensor) -> bool:
    return bool(_stand_ins) and any(id(tensor) in table for table in _stand_ins)


def stand_in(tensor: Tensor) -> Tensor:
    """The tensor itself, unless it is the model's own and a call is bound."""
    for table in reversed(_stand_ins):
        if (found := table.get(id(tensor))) is not None:
            return recompute.in_place_of(tensor, (lambda: found) if isinstance(found, Tensor) else found)
    return tensor


def views_of_weights(model: nn.Module, weights: Sequence[Tensor]) -> list[tuple[Tensor, int]]:
    """Attributes and buffers such as `self.transposed = self.weight.t()`, each with the index of its weight."""
    by_storage: dict[int, list[int]] = {}
    weights = [_torch.local_of(weight) if type(weight) is DTensor else weight for weight in weights]
    for index, weight in enumerate(weights):
        if weight.numel() and not weight.is_meta and type(weight).__torch_dispatch__ is Tensor.__torch_dispatch__:
            by_storage.setdefault(weight.untyped_storage().data_ptr(), []).append(index)
    views = {}
    for module in model.modules():
        values = [list(value.values()) if isinstance(value, dict) else value for value in vars(module).values()]
        for kept in among(Tensor, values, None):
            is_split = type(kept) is DTensor and not isinstance(kept, nn.Parameter)
            tensor = _torch.local_of(kept).detach() if is_split else kept  # type: ignore[arg-type]
            if type(tensor) is not Tensor or not tensor.numel() or tensor.is_meta or tensor.layout != weights[0].layout:
                continue
            for index in by_storage.get(tensor.untyped_storage().data_ptr(), ()):
                (start, end) = byte_range(tensor)
                (low, high) = byte_range(weights[index])
                if low <= start and end <= high and tensor.dtype == weights[index].dtype:
                    views[id(kept)] = kept, index
    return list(views.values())


@functools.cache
def _redirecting(cls: type) -> type:
    if hasattr(cls, "_redirects"):
        return cls
    members = {"__slots__": (), "_redirects": True, "__torch_function__": classmethod(_redirect)}
    if issubclass(cls, DTensor):  # These read the local tensor, and no `__torch_function__` hears of it.
        members |= {name: _redirected_method(name) for name in ("to_local", "full_tensor", "redistribute")}
    return type(cls.__name__, (cls,), members)


def _redirected_method(name: str) -> Callable[..., Any]:
    return lambda tensor, *args, **kwargs: getattr(DTensor, name)(stand_in(tensor), *args, **kwargs)


def _redirect(cls: type, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    kwargs = kwargs or {}
    if any(map(is_redirected, among(Tensor, args, kwargs))):
        args, kwargs = swapped(stand_in, args, kwargs)
        return func(*args, **kwargs)
    with _torch.no_overrides():  # A copy that was made during a call, and got this class.
        return func(*args, **kwargs)
