"""Makes a handle behave as the Parameter that it stands for, in all that does not reach a kernel."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from functional_fsdp import _torch
from functional_fsdp._gather.call_state import CallState
from functional_fsdp._torch.arguments import DIFFERENTIATE, among, differentiate, name_of, swapped

from . import full_precision, precision, recompute
from .guards import Standing, before_use, is_stale
from .handle import Handle, WeightHandle, plain, rebind
from .shortcuts import READS, linear, without_graph

LINEAR = nn.functional.linear
RECURRENT = {"lstm", "gru", "rnn_tanh", "rnn_relu"}


class Inert(Handle):
    """Leaves an operation to the other tensor subclasses among its arguments."""

    __slots__ = ()
    __torch_function__ = _torch.NO_TORCH_FUNCTION


def intercept(cls: type, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    is_read = func in READS and not kwargs and not torch.is_grad_enabled()
    if is_read and (result := without_graph(func, args)) is not NotImplemented:
        return result
    if len(types) > 1 and precision.UncastBuffer in types:
        return NotImplemented  # It settles its own dtype first, and calls again.
    kwargs = kwargs or {}
    is_mixed = False
    is_altered = False
    for handle in among(Handle, args, kwargs):
        call = handle._source.call
        standing = before_use(handle)
        if standing is Standing.STALE:
            args, kwargs = swapped(_brought_up_to_date, args, kwargs)
            return func(*args, **kwargs)
        is_mixed |= call.is_mixed
        is_altered |= standing is Standing.ALTERED
    if (override := _OVERRIDES.get(func)) and (result := override(*args, **kwargs)) is not NotImplemented:
        return result
    if is_altered:
        args, kwargs = swapped(_as_altered, args, kwargs)
    if len(types) > 1 and any(other not in full_precision.PLAIN and not issubclass(other, Handle) for other in types):
        if is_mixed and (aligned := precision.aligned(func, args, kwargs)):
            args, kwargs = aligned
        args, kwargs = swapped(_inert, args, kwargs)
        return func(*args, **kwargs)
    with _torch.no_overrides():
        if func is LINEAR and not kwargs and (result := linear(*args)) is not NotImplemented:
            return result
        if call.device_type == "cuda" and name_of(func) in RECURRENT:  # cuDNN reads its weights' storage.
            args, kwargs = swapped(plain, args, kwargs)
        if is_mixed and (call.may_write or full_precision.Followed in types):
            return full_precision.follow(precision.run, func, args, kwargs)
        return precision.run(func, args, kwargs) if is_mixed else func(*args, **kwargs)


Handle.__torch_function__ = classmethod(intercept)  # type: ignore[method-assign, assignment]


def _inert(tensor: Tensor) -> Tensor:
    if not isinstance(tensor, Handle):
        return tensor
    with _torch.no_overrides():
        alias: Tensor = torch.ops.aten.alias(tensor)
    alias.__class__ = Inert
    return alias


def _as_altered(tensor: Tensor) -> Tensor:
    """A handle's flag and dtype are fixed, so a weight that the model froze or widened is swapped at each use."""
    if type(tensor) is Tensor or not isinstance(tensor, WeightHandle):
        return tensor
    call = tensor._source.call
    index = tensor._source.weight.index
    with _torch.no_overrides():
        seen = recompute.in_place_of(tensor, tensor.detach) if index in call.edits.frozen else tensor
        if index in call.edits.widened and isinstance(seen := seen.to(call.edits.widened[index]), Handle):
            seen._source.is_read_only = True
    return seen


def _brought_up_to_date(tensor: Tensor) -> Tensor:
    if not isinstance(tensor, Handle) or not is_stale(tensor):
        return tensor
    source = tensor._source
    view = tensor._view
    model = source.call.model
    current = (model.bound.handles if model.bound else model.weights)[source.weight.index]
    if isinstance(tensor, WeightHandle):
        return recompute.in_place_of(tensor, lambda: current)
    with _torch.no_overrides():
        is_attached = tensor.requires_grad
    return recompute.in_place_of(tensor, lambda: view.of(current if is_attached else current.detach()))


# ---- What autograd knows of a leaf. A handle is no leaf, since its gradient must go on to the shards.


def _of_weights(override: Callable[..., Any]) -> Callable[..., Any]:
    """The override gets the call and the weight's index first. Views and casts keep PyTorch's behaviour."""

    def guarded(handle: Tensor, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(handle, WeightHandle):
            return NotImplemented
        return override(handle._source.call, handle._source.weight.index, handle, *args, **kwargs)

    return guarded


def _get_requires_grad(call: CallState, index: int, handle: Handle) -> Any:
    owner = call.model.owner
    return owner.shards[index].requires_grad if owner else call.edits.requires_grad[index]


def _set_requires_grad(call: CallState, index: int, handle: Handle, requires_grad: bool = True) -> Handle:
    is_live = call.spec.is_live[index]
    if owner := call.model.owner:
        owner.set_requires_grad(index, requires_grad, is_live, call.is_running)
        if not is_live:
            return handle
    with _torch.no_overrides():
        is_leaf = handle.grad_fn is None
        if is_leaf:
            handle.requires_grad_(requires_grad)
    call.edits.set_requires_grad(index, requires_grad, is_live=not is_leaf)
    return handle


def _get_grad(call: CallState, index: int, handle: Handle) -> Any:
    if (owner := call.model.owner) and index not in call.edits.grads:
        return owner.shards[index].grad
    with _torch.no_overrides():
        return handle.grad if handle.is_leaf else call.edits.grads.get(index)


def _set_grad(call: CallState, index: int, handle: Handle, grad: Tensor | None = None) -> None:
    if (owner := call.model.owner) and index not in call.edits.grads:
        owner.shards[index].grad = grad
        return
    with _torch.no_overrides():
        if handle.is_leaf:
            handle.grad = grad
        elif grad is None:
            call.edits.set_grad(index, None)
        elif grad.shape != handle.shape:
            raise RuntimeError(f"{handle._source.weight.leaf.name} cannot take a gradient of shape {grad.shape}")
        else:
            call.edits.set_grad(index, plain(grad).to(handle.dtype))


def _register(method: Callable[..., Any], call: CallState, index: int, handle: Handle, hook: Any) -> Any:
    """A hook goes on the model's own Parameter, so that it lasts from call to call."""
    with _torch.no_overrides():
        removable = method(call.model.weights[index], hook)
    if binding := call.binding:
        binding.connect_hooks(index)
    return removable


# ---- What needs the bytes


def _on_data(method: Callable[..., Any], route: str, needs_detach: bool = False) -> Callable[..., Any]:
    def override(handle: Tensor, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(handle, Handle):
            return method(handle, *map(plain, args[:1]), *args[1:], **kwargs)
        if needs_detach and handle.requires_grad and not kwargs.get("force") and torch.is_grad_enabled():
            raise RuntimeError(f"Can't call {name_of(method)}() on Tensor that requires grad. Use detach() first.")
        data = handle._view.of(getattr(handle._source, route)())
        result = method(data, *(plain(arg) if isinstance(arg, Tensor) else arg for arg in args), **kwargs)
        return handle if result is data else result

    return override


def _differentiate(func: Any, *args: Any, **kwargs: Any) -> Any:
    """`backward(inputs=weights)` fills the `.grad` of leaves only, so for handles it is done by hand."""
    inputs = among(Tensor, [kwargs.get("inputs")], None)
    if func != torch.autograd.backward or not (weights := among(WeightHandle, inputs, None)):
        return differentiate(func, plain, args, kwargs)
    if owner := weights[0]._source.call.model.owner:
        owner.pause()
        return func(*args, **kwargs | {"inputs": list(map(_brought_up_to_date, inputs))})
    options = {name: kwargs[name] for name in ("retain_graph", "create_graph") if name in kwargs}
    grads = torch.autograd.grad(args[0], inputs, kwargs.get("grad_tensors"), allow_unused=True, **options)
    for tensor, grad in zip(inputs, grads, strict=True):
        if grad is not None:
            tensor.grad = grad.clone() if tensor.grad is None else tensor.grad + grad
    return None


def _set_data(handle: Tensor, value: Tensor) -> Any:
    if isinstance(handle, WeightHandle) and isinstance(value, Handle) and value._view.is_whole:
        source = handle._source
        dtype = value._view.meta.dtype
        if value._source.is_lossless_cast_of(source, handle._view):
            source.call.edits.set_dtype(source.weight, dtype)
            return None
    if not isinstance(handle, Handle):
        return NotImplemented
    with _torch.no_overrides():
        stored = handle._source.exact_dtype(handle._view)
        return rebind(handle, value, full_precision.for_data(handle, value, stored) if stored else None)


def _is_set_to(first: Tensor, second: Tensor) -> bool:
    if not (isinstance(first, Handle) and isinstance(second, Handle)):
        return False
    return first._source is second._source and first._view.geometry == second._view.geometry


def _as_subclass(handle: Tensor, cls: type[Tensor]) -> Tensor:
    return handle if cls is Tensor or cls is nn.Parameter else plain(handle).as_subclass(cls)


_T: Any = Tensor
_ROUTES = {
    "read": ["tolist", "is_shared"],
    "write": ["apply_", "map_", "map2_"],
    "lend": ["data_ptr", "const_data_ptr"],
    "expose": ["untyped_storage", "storage"],
}
_OVERRIDES: dict[Any, Callable[..., Any]] = {
    _T.requires_grad.__get__: _of_weights(_get_requires_grad),
    _T.requires_grad.__set__: _of_weights(_set_requires_grad),
    _T.requires_grad_: _of_weights(_set_requires_grad),
    _T.detach_: _of_weights(functools.partial(_set_requires_grad, requires_grad=False)),
    _T.grad_dtype.__get__: lambda handle: handle.dtype,
    **dict.fromkeys(_torch.GET_GRAD_DTYPE_OVERRIDE, lambda _: False),
    _T.__format__: lambda handle, spec: format(handle.item() if handle.ndim == 0 else repr(handle), spec),
    _T.is_leaf.__get__: _of_weights(lambda *_: True),
    _T.grad_fn.__get__: _of_weights(lambda *_: None),
    _T.retain_grad: _of_weights(lambda *_: None),
    _T.grad.__get__: _of_weights(_get_grad),
    _T.grad.__set__: _of_weights(_set_grad),
    _T.grad.__delete__: _of_weights(_set_grad),
    _T.data.__set__: _set_data,
    _T.is_set_to: _is_set_to,
    _T.as_subclass: _as_subclass,
    _T.share_memory_: lambda handle: handle,
    _T.__cuda_array_interface__.__get__: _on_data(_T.__cuda_array_interface__.__get__, "lend", needs_detach=True),
    _torch.FLATTEN_RNN_WEIGHTS: lambda *_: None,
    **{
        m: _of_weights(functools.partial(_register, m))
        for m in (_T.register_hook, _T.register_post_accumulate_grad_hook)
    },
    **{m: _on_data(m, "expose", needs_detach=True) for m in (_T.numpy, _T.__array__, _T.__dlpack__)},
    **{m: _on_data(m, route) for route, names in _ROUTES.items() for name in names if (m := getattr(_T, name, None))},
    **{func: functools.partial(_differentiate, func) for func in DIFFERENTIATE},
}
