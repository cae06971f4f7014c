"""While a call is bound, the model's own tensors lead to the call's, by whatever path the code reaches them.

A list of weights made in `__init__`, a closure or a default argument all bypass the module's slot. For as long as
the call runs, such a tensor has a class that redirects every operation.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence

from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from functional_fsdp import _torch
from functional_fsdp._layout.leaves import byte_range
from functional_fsdp._torch.arguments import among, swapped
from functional_fsdp._torch.typedefs import Args, Func, Kwargs, Types

from . import recompute

StandIn = Tensor | Callable[[], Tensor]  # What a call uses for one of the model's own tensors, or how to make that.
# A table for each call that is bound, innermost last, by the id of the model's own tensor. It belongs to the process,
# since a `__torch_function__` is given nothing that would lead it to a call.
_stand_ins: list[Mapping[int, StandIn]] = []


@contextlib.contextmanager
def redirected(tensors: Sequence[Tensor], stand_ins: Mapping[int, StandIn]) -> Iterator[None]:
    """Makes every operation on these tensors use their stand-ins, which are keyed by the tensors' ids."""
    classes = list(map(type, tensors))
    _stand_ins.append(stand_ins)
    try:
        for tensor, cls in zip(tensors, classes, strict=True):
            tensor.__class__ = _redirecting(cls)
        yield
    finally:
        for tensor, cls in zip(reversed(tensors), reversed(classes), strict=True):
            tensor.__class__ = cls
        position = next(position for position, table in enumerate(_stand_ins) if table is stand_ins)
        del _stand_ins[position]


def is_redirected(tensor: Tensor) -> bool:
    return bool(_stand_ins) and any(id(tensor) in table for table in _stand_ins)


def stand_in(tensor: Tensor) -> Tensor:
    """What the bound call uses for one of the model's own tensors. Any other tensor is returned as it is."""
    for table in reversed(_stand_ins):
        if (entry := table.get(id(tensor))) is not None:
            make = (lambda: entry) if isinstance(entry, Tensor) else entry
            return recompute.in_place_of(tensor, make)
    return tensor


def views_of_weights(model: nn.Module, weights: Sequence[Tensor]) -> list[tuple[Tensor, int]]:
    """Finds attributes and buffers such as `self.transposed = self.weight.t()`, each with the index of its weight."""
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
                start, end = byte_range(tensor)
                low, high = byte_range(weights[index])
                if low <= start and end <= high and tensor.dtype == weights[index].dtype:
                    views[id(kept)] = kept, index
    return list(views.values())


@functools.cache
def _redirecting(cls: type) -> type:
    """A subclass that redirects every operation. Other tensor subclasses know it by `_redirects`, and give way."""
    if hasattr(cls, "_redirects"):
        return cls
    members = {"__slots__": (), "_redirects": True, "__torch_function__": classmethod(_redirect)}
    if issubclass(cls, DTensor):  # These read the local tensor, and no `__torch_function__` hears of it.
        members |= {name: _redirected_method(name) for name in ("to_local", "full_tensor", "redistribute")}
    return type(cls.__name__, (cls,), members)


def _redirected_method(name: str) -> Func:
    return lambda tensor, *args, **kwargs: getattr(DTensor, name)(stand_in(tensor), *args, **kwargs)


def _redirect(cls: type, func: Func, types: Types, args: Args = (), kwargs: Kwargs | None = None) -> object:
    kwargs = kwargs or {}
    if any(map(is_redirected, among(Tensor, args, kwargs))):
        args, kwargs = swapped(stand_in, args, kwargs)
        return func(*args, **kwargs)
    with _torch.no_overrides():  # A copy that was made during a call, and got this class.
        return func(*args, **kwargs)
