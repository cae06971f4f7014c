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


class StandIns:
    """The model's own tensors, and what one call uses in their place."""

    def __init__(self, weights: Sequence[Tensor], indices: Mapping[int, int], seen: Mapping[int, Tensor]) -> None:
        """`indices` are by a weight's id, and `seen` is by its index."""
        self.own = list(weights)
        self._indices = indices
        self._seen = seen
        self._others: dict[int, StandIn] = {}  # By id.

    def add(self, own: Tensor, stand_in: StandIn) -> None:
        self.own.append(own)
        self._others[id(own)] = stand_in

    def __contains__(self, tensor: Tensor) -> bool:
        return id(tensor) in self._indices or id(tensor) in self._others

    def __getitem__(self, tensor: Tensor) -> Tensor:
        if (index := self._indices.get(id(tensor))) is not None:
            return self._seen[index]
        entry = self._others[id(tensor)]
        return entry if isinstance(entry, Tensor) else entry()


# Those of each call that is bound, innermost last. The list belongs to the process, since a `__torch_function__` is
# given nothing that would lead it to a call.
_stand_ins: list[StandIns] = []


@contextlib.contextmanager
def redirected(stand_ins: StandIns) -> Iterator[None]:
    """Makes every operation on the model's own tensors use their stand-ins."""
    classes = list(map(type, stand_ins.own))
    new = {cls: _redirecting(cls) for cls in set(classes) if not hasattr(cls, "_redirects")}
    changed = [pair for pair in zip(stand_ins.own, classes, strict=True) if pair[1] in new] if new else []
    _stand_ins.append(stand_ins)
    try:
        for tensor, cls in changed:
            tensor.__class__ = new[cls]
        yield
    finally:
        for tensor, cls in changed:
            tensor.__class__ = cls
        _stand_ins.remove(stand_ins)


def is_redirected(tensor: Tensor) -> bool:
    return bool(_stand_ins) and any(tensor in stand_ins for stand_ins in _stand_ins)


def stand_in(tensor: Tensor) -> Tensor:
    """What the bound call uses for one of the model's own tensors. Any other tensor is returned as it is."""
    for stand_ins in reversed(_stand_ins):
        if tensor in stand_ins:
            return recompute.in_place_of(tensor, functools.partial(stand_ins.__getitem__, tensor))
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
