"""A weight that tensor parallelism has split. In a call it is a `DTensor` whose local tensor is a handle."""

from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from functional_fsdp import _torch
from functional_fsdp._layout.wrappers import Patch, Wrapper
from functional_fsdp._torch.arguments import DIFFERENTIATE, among, differentiate, name_of, swapped
from functional_fsdp._torch.typedefs import Args, Func, Kwargs, Types

from . import precision, recompute
from .guards import STALE, before_use
from .handle import Handle, is_stale
from .operations import NORMS

_T: Any = Tensor  # The stubs do not show the descriptors behind its properties.
# These are passed on to the handle, which knows how to behave as a leaf Parameter.
_LEAF_FUNCTIONS = {
    *(flag.__get__ for flag in (_T.requires_grad, _T.is_leaf, _T.grad_fn, _T.grad)),
    *(_T.requires_grad.__set__, _T.requires_grad_, _T.detach_, _T.retain_grad, _T.grad.__set__, _T.grad.__delete__),
    *(_T.register_hook, _T.register_post_accumulate_grad_hook),
}


class Split(Wrapper):
    """How one weight is split over the tensor-parallel mesh. Its leaf is this rank's slice."""

    def __init__(self, own: DTensor) -> None:
        super().__init__(own)
        self.mesh = own.device_mesh
        self.placements = own.placements
        self._shape = own.shape
        self._strides = own.stride()
        self._specs: dict[torch.dtype, Any] = {}

    def of(self, local: Tensor, cls: type[DTensor] = DTensor) -> DTensor:
        """Wraps a slice in a `DTensor` that is split as the weight is, outside any graph."""
        if (spec := self._specs.get(local.dtype)) is None:
            meta = torch.empty_strided(self._shape, self._strides, dtype=local.dtype, device="meta")
            spec = self._specs[local.dtype] = _torch.tensor_spec(self.mesh, self.placements, meta)
        return cls(local, spec, requires_grad=False)

    def local_gradient(self, grad: DTensor) -> Tensor:
        """This rank's slice of a gradient. A replicated weight may have a partial one, which is summed here."""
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
    """The `DTensor` in a split weight's slot.

    A `DTensor` turns to its local tensor only below autograd, so this does what a handle does above it.
    """

    __slots__ = ("_handle",)
    _handle: Handle

    @classmethod
    def __torch_function__(cls, func: Func, types: Types, args: Args = (), kwargs: Kwargs | None = None) -> object:
        if any(issubclass(other, Handle | precision.UncastBuffer) or hasattr(other, "_redirects") for other in types):
            return NotImplemented  # They put something else in their own place, and call again.
        kwargs = kwargs or {}
        for weight in among(SplitWeight, args, kwargs):
            handle = weight._handle
            call = handle._source.call
            if before_use(handle) is STALE:
                args, kwargs = swapped(_brought_up_to_date, args, kwargs)
                return func(*args, **kwargs)
        if func is torch.autograd.backward and among(SplitWeight, [kwargs.get("inputs")], None):
            _, kwargs = swapped(_handle_of, (), kwargs)  # It is the handles' `.grad` that it must fill.
            return func(*args, **kwargs)
        if func in DIFFERENTIATE:
            return differentiate(func, _plain, args, kwargs)
        if func in _LEAF_FUNCTIONS and isinstance(args[0], SplitWeight):
            return _ask_handle(func, args[0], args[1:], kwargs)
        with _torch.no_overrides():
            if func == _T.data.__set__:  # PyTorch's own would leave the local tensor as it is.
                _set_data(*args)
                return None
            if call.edits.frozen:
                args, kwargs = swapped(_detached_if_frozen, args, kwargs)
            # The extra argument tells it which dtype is the weight's.
            operands = precision.cast_operands(func, (*args, handle), kwargs) if call.is_mixed else None
            if operands is None:
                return func(*args, **kwargs)
            cast_args, cast_kwargs = operands
            result = func(*cast_args[:-1], **cast_kwargs)
            return result.to(among(Tensor, args, kwargs)[0].dtype) if name_of(func) in NORMS else result

    # No `__torch_function__` hears of these two.

    def to_local(self, **options: Any) -> Tensor:
        weight: Any = _brought_up_to_date(self)
        return DTensor.to_local(_detached_if_frozen(self), **options) if weight is self else weight.to_local(**options)

    def redistribute(self, *args: Any, **options: Any) -> DTensor:
        weight: Any = _brought_up_to_date(self)
        if weight is self:
            return DTensor.redistribute(_detached_if_frozen(self), *args, **options)
        return weight.redistribute(*args, **options)  # type: ignore[no-any-return]

    def __deepcopy__(self, memo: dict[int, Tensor]) -> Tensor:
        return memo.setdefault(id(self), torch.nn.Parameter(self.detach().clone(), self.requires_grad))


class Rewrap(torch.autograd.Function):
    """`DTensor.from_local`, for our subclass."""

    @staticmethod
    def forward(ctx: Any, handle: Tensor, split: Split) -> DTensor:
        ctx.split = split
        ctx.set_materialize_grads(False)
        return split.of(handle.detach(), SplitWeight)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, None]:
        return None if grads[0] is None else ctx.split.local_gradient(grads[0]), None


def _ask_handle(func: Func, weight: SplitWeight, args: Args, kwargs: Kwargs) -> object:
    """Runs one of `_LEAF_FUNCTIONS` on the weight's handle. A gradient goes in as its slice, and comes out split."""
    source = weight._handle._source
    split = cast(Split, source.call.model.wrappers[source.weight.index])
    args = [split.local_gradient(arg) if type(arg) is DTensor else arg for arg in args]
    result = func(weight._handle, *args, **kwargs)
    if result is weight._handle:
        return weight
    return split.of(result) if type(result) is Tensor else result


def _plain(tensor: Tensor) -> Tensor:
    return tensor.clone() if isinstance(tensor, SplitWeight) else tensor


def _set_data(weight: Tensor, value: Tensor) -> None:
    if not isinstance(value, DTensor) or (value.shape, value.dtype) != (weight.shape, weight.dtype):
        raise RuntimeError("inside a call, a split weight's data can only become a DTensor of the same shape and dtype")
    weight.detach().copy_(value.detach())


def _handle_of(tensor: Tensor) -> Tensor:
    return tensor._handle if isinstance(tensor, SplitWeight) else tensor


def _detached_if_frozen(tensor: Tensor) -> Any:
    """Detaches a weight that the model has frozen during the call."""
    if not isinstance(tensor, SplitWeight):
        return tensor
    source = tensor._handle._source
    if source.weight.index not in source.call.edits.frozen:
        return tensor
    with _torch.no_overrides():
        return recompute.in_place_of(tensor, tensor.detach)


def _brought_up_to_date(tensor: Tensor) -> Tensor:
    """Replaces a weight that the model kept from an earlier call with the current one."""
    if not isinstance(tensor, SplitWeight) or not is_stale(tensor._handle):
        return tensor
    source = tensor._handle._source
    model = source.call.model
    weights = model.bound.seen if model.bound else model.weights
    return recompute.in_place_of(tensor, lambda: weights[source.weight.index])
