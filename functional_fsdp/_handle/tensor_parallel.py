"""A weight that tensor parallelism has split. In a call it is a `DTensor` whose local tensor is a handle."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from functional_fsdp import _torch
from functional_fsdp._layout.wrappers import Patch, Wrapper
from functional_fsdp._torch.arguments import DIFFERENTIATE, among, differentiate, name_of, swapped

from . import precision, recompute
from .guards import Standing, before_use, is_stale
from .handle import Handle
from .operations import NORMS

_T: Any = Tensor
# The handle answers these, since it is the one that passes for a leaf.
_OF_THE_LEAF = {
    *(flag.__get__ for flag in (_T.requires_grad, _T.is_leaf, _T.grad_fn, _T.grad)),
    *(_T.requires_grad.__set__, _T.requires_grad_, _T.detach_, _T.retain_grad, _T.grad.__set__, _T.grad.__delete__),
    *(_T.register_hook, _T.register_post_accumulate_grad_hook),
}


class Split(Wrapper):
    def __init__(self, own: DTensor) -> None:
        super().__init__(own)
        self.mesh = own.device_mesh
        self.placements = own.placements
        self._shape = own.shape
        self._strides = own.stride()
        self._specs: dict[torch.dtype, Any] = {}

    def of(self, local: Tensor, cls: type[DTensor] = DTensor) -> DTensor:
        """Split as the weight is, and outside any graph."""
        if (spec := self._specs.get(local.dtype)) is None:
            meta = torch.empty_strided(self._shape, self._strides, dtype=local.dtype, device="meta")
            spec = self._specs[local.dtype] = _torch.tensor_spec(self.mesh, self.placements, meta)
        return cls(local, spec, requires_grad=False)

    def local_gradient(self, grad: DTensor) -> Tensor:
        """A replicated weight may have a partial gradient, which is summed here."""
        if grad.placements != self.placements:
            grad = grad.redistribute(placements=self.placements)
        return grad.to_local() if torch.is_grad_enabled() and grad.requires_grad else _torch.local_of(grad)

    def around(self, handles: Sequence[Tensor]) -> tuple[Tensor, list[Patch]]:
        weight = Rewrap.apply(handles[0], self)
        if weight.grad_fn is not None:  # Else it would wait, with its gradient, until the end of the pass.
            _torch.run_first(weight.grad_fn)
        weight._handle = handles[0]
        weight.__dict__ = self.own.__dict__
        return weight, []

    def values(self) -> list[Tensor]:
        return [_torch.local_of(self.own).detach()]

    def fill(self, values: Sequence[Tensor]) -> None:
        _torch.become_dtensor(self.own, self.of(values[0]).requires_grad_(self.own.requires_grad))


class SplitWeight(DTensor):
    """A `DTensor` computes with its local tensor below autograd, so this does what a handle does above it."""

    __slots__ = ("_handle",)
    _handle: Any

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(issubclass(other, Handle | precision.UncastBuffer) or hasattr(other, "_redirects") for other in types):
            return NotImplemented  # They put something else in their own place, and call again.
        kwargs = kwargs or {}
        for weight in among(SplitWeight, args, kwargs):
            call = (handle := weight._handle)._source.call
            if before_use(handle) is Standing.STALE:
                args, kwargs = swapped(_brought_up_to_date, args, kwargs)
                return func(*args, **kwargs)
        if func is torch.autograd.backward and among(SplitWeight, [kwargs.get("inputs")], None):
            return func(*args, **swapped(_handle_of, (), kwargs)[1])  # It is the handles' `.grad` that it must fill.
        if func in DIFFERENTIATE:
            return differentiate(func, _unwrapped, args, kwargs)
        if func in _OF_THE_LEAF and isinstance(weight := args[0], SplitWeight):
            split = call.model.wrappers[weight._handle._source.weight.index]
            rest = [split.local_gradient(arg) if type(arg) is DTensor else arg for arg in args[1:]]
            result = func(weight._handle, *rest, **kwargs)
            return weight if result is weight._handle else split.of(result) if type(result) is Tensor else result
        with _torch.no_overrides():
            if func == _T.data.__set__:  # PyTorch's own would leave the local tensor as it is.
                return _set_data(*args)
            if call.edits.frozen:
                args, kwargs = swapped(_as_altered, args, kwargs)
            # The extra argument tells it which dtype is the weight's.
            if not call.is_mixed or (cast := precision.aligned(func, (*args, handle), kwargs)) is None:
                return func(*args, **kwargs)
            result = func(*cast[0][:-1], **cast[1])
            return result.to(among(Tensor, args, kwargs)[0].dtype) if name_of(func) in NORMS else result

    # No `__torch_function__` hears of these two.

    def to_local(self, **options: Any) -> Tensor:
        weight: Any = _brought_up_to_date(self)
        return DTensor.to_local(_as_altered(self), **options) if weight is self else weight.to_local(**options)

    def redistribute(self, *args: Any, **options: Any) -> DTensor:
        weight: Any = _brought_up_to_date(self)
        if weight is self:
            return DTensor.redistribute(_as_altered(self), *args, **options)
        return weight.redistribute(*args, **options)  # type: ignore[no-any-return]

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return memo.setdefault(id(self), torch.nn.Parameter(self.detach().clone(), self.requires_grad))


class Rewrap(torch.autograd.Function):
    """`DTensor.from_local`, for our subclass."""

    @staticmethod
    def forward(ctx: Any, handle: Tensor, split: Split) -> DTensor:
        ctx.split = split
        ctx.set_materialize_grads(False)
        return split.of(handle.detach(), SplitWeight)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Tensor | None, None]:
        return None if grads[0] is None else ctx.split.local_gradient(grads[0]), None


def _unwrapped(tensor: Tensor) -> Tensor:
    return tensor.clone() if isinstance(tensor, SplitWeight) else tensor


def _set_data(weight: Tensor, value: Tensor) -> None:
    if not isinstance(value, DTensor) or (value.shape, value.dtype) != (weight.shape, weight.dtype):
        raise RuntimeError("inside a call, a split weight's data can only become a DTensor of the same shape and dtype")
    weight.detach().copy_(value.detach())


def _handle_of(tensor: Tensor) -> Tensor:
    return tensor._handle if isinstance(tensor, SplitWeight) else tensor


def _as_altered(tensor: Tensor) -> Any:
    """The model may have frozen the weight during the call."""
    if (
        not isinstance(tensor, SplitWeight)
        or (source := tensor._handle._source).weight.index not in source.call.edits.frozen
    ):
        return tensor
    with _torch.no_overrides():
        return recompute.in_place_of(tensor, tensor.detach)


def _brought_up_to_date(tensor: Tensor) -> Tensor:
    if not isinstance(tensor, SplitWeight) or not is_stale(tensor._handle):
        return tensor
    source = tensor._handle._source
    model = source.call.model
    return recompute.in_place_of(
        tensor, lambda: (model.bound.seen if model.bound else model.weights)[source.weight.index]
    )
