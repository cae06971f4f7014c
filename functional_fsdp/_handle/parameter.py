"""Makes a handle behave as the Parameter that it stands for, in all that does not reach a kernel.

`OVERRIDES` has a replacement for each such function of PyTorch's. One that returns NotImplemented leaves it to PyTorch.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from functional_fsdp import _torch
from functional_fsdp._gather.call_state import CallState
from functional_fsdp._torch.arguments import DIFFERENTIATE, among, differentiate, name_of
from functional_fsdp._torch.typedefs import Func

from . import full_precision
from .guards import brought_up_to_date
from .handle import Handle, WeightHandle, plain, set_data
from .source import Source

# ---- What autograd knows of a leaf. A handle only passes for one, since its gradient must go on to the shards.


def _for_weights(override: Func) -> Func:
    """Limits an override to whole weights, and passes it the call and the weight's index first."""

    def guarded(handle: Tensor, *args: object, **kwargs: object) -> object:
        if not isinstance(handle, WeightHandle):
            return NotImplemented
        return override(handle._source.call, handle._source.weight.index, handle, *args, **kwargs)

    return guarded


def _get_requires_grad(call: CallState, index: int, handle: Handle) -> bool:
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


def _get_grad(call: CallState, index: int, handle: Handle) -> Tensor | None:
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


def _register_hook(method: Func, call: CallState, index: int, handle: Handle, hook: Func) -> object:
    """Puts a hook on the model's own Parameter, so that it lasts from call to call."""
    with _torch.no_overrides():
        removable = method(call.model.weights[index], hook)
    if binding := call.binding:
        binding.connect_hooks(index)
    return removable


# ---- What needs the data itself


def _on_data(method: Func, get_data: Callable[[Source], Tensor], needs_detach: bool = False) -> Func:
    """An override that runs a method on the handle's data, which `get_data` takes from its source."""

    def override(handle: Tensor, *args: Any, **kwargs: object) -> object:
        if not isinstance(handle, Handle):
            return method(handle, *map(plain, args[:1]), *args[1:], **kwargs)
        if needs_detach and handle.requires_grad and not kwargs.get("force") and torch.is_grad_enabled():
            raise RuntimeError(f"Can't call {name_of(method)}() on Tensor that requires grad. Use detach() first.")
        data = handle._view.of(get_data(handle._source))
        result = method(data, *(plain(arg) if isinstance(arg, Tensor) else arg for arg in args), **kwargs)
        return handle if result is data else result

    return override


def _differentiate(func: Any, *args: Any, **kwargs: Any) -> object:
    """Runs `backward` or `autograd.grad`. `backward(inputs=...)` fills only leaves, so this fills handles' `.grad`."""
    inputs = among(Tensor, [kwargs.get("inputs")], None)
    weights = among(WeightHandle, inputs, None)
    if func != torch.autograd.backward or not weights:
        return differentiate(func, plain, args, kwargs)
    if owner := weights[0]._source.call.model.owner:
        owner.pause()
        return func(*args, **kwargs | {"inputs": list(map(brought_up_to_date, inputs))})
    options = {name: kwargs[name] for name in ("retain_graph", "create_graph") if name in kwargs}
    grads = torch.autograd.grad(args[0], inputs, kwargs.get("grad_tensors"), allow_unused=True, **options)
    for tensor, grad in zip(inputs, grads, strict=True):
        if grad is not None:
            tensor.grad = grad.clone() if tensor.grad is None else tensor.grad + grad
    return None


def _set_data(handle: Tensor, value: Tensor) -> object:
    """Does `handle.data = value`. For `module.float()` and the like, it only notes the weight's new dtype."""
    if isinstance(handle, WeightHandle) and isinstance(value, Handle) and value._view.is_whole:
        source = handle._source
        dtype = value._view.meta.dtype
        may_round = hasattr(handle, "_is_cast_by_its_layer") and value._source.weight is source.weight
        if (may_round and value._source.copy is None) or value._source.is_lossless_cast_of(source, handle._view):
            source.call.edits.set_dtype(source.weight, dtype)
            return None
    if not isinstance(handle, Handle):
        return NotImplemented
    with _torch.no_overrides():
        exact_dtype = handle._source.exact_dtype(handle._view)
        exact = full_precision.exact_data(handle, value, exact_dtype) if exact_dtype else None
        set_data(handle, value, exact)
    return None


def _is_set_to(first: Tensor, second: Tensor) -> bool:
    if not (isinstance(first, Handle) and isinstance(second, Handle)):
        return False
    return first._source is second._source and first._view.geometry == second._view.geometry


def _as_subclass(handle: Tensor, cls: type[Tensor]) -> Tensor:
    return handle if cls is Tensor or cls is nn.Parameter else plain(handle).as_subclass(cls)


_T: Any = Tensor  # The stubs do not show the descriptors behind its properties.
# The methods that need the data, by how they get it. Not every release has them all.
_DATA_METHODS: dict[Callable[[Source], Tensor], list[str]] = {
    Source.read: ["tolist", "is_shared"],
    Source.write: ["apply_", "map_", "map2_"],
    Source.read_for_pointer: ["data_ptr", "const_data_ptr"],
    Source.expose: ["untyped_storage", "storage"],
}
OVERRIDES: dict[object, Func] = {
    _T.requires_grad.__get__: _for_weights(_get_requires_grad),
    _T.requires_grad.__set__: _for_weights(_set_requires_grad),
    _T.requires_grad_: _for_weights(_set_requires_grad),
    _T.detach_: _for_weights(functools.partial(_set_requires_grad, requires_grad=False)),
    _T.grad_dtype.__get__: lambda handle: handle.dtype,
    **dict.fromkeys(_torch.GET_GRAD_DTYPE_OVERRIDE, lambda _: False),
    _T.__format__: lambda handle, spec: format(handle.item() if handle.ndim == 0 else repr(handle), spec),
    _T.is_leaf.__get__: _for_weights(lambda *_: True),
    _T.grad_fn.__get__: _for_weights(lambda *_: None),
    _T.retain_grad: _for_weights(lambda *_: None),
    _T.grad.__get__: _for_weights(_get_grad),
    _T.grad.__set__: _for_weights(_set_grad),
    _T.grad.__delete__: _for_weights(_set_grad),
    _T.data.__set__: _set_data,
    _T.is_set_to: _is_set_to,
    _T.as_subclass: _as_subclass,
    _T.share_memory_: lambda handle: handle,
    _T.__cuda_array_interface__.__get__: _on_data(
        _T.__cuda_array_interface__.__get__, Source.read_for_pointer, needs_detach=True
    ),
    _torch.FLATTEN_RNN_WEIGHTS: lambda *_: None,
    **{
        method: _for_weights(functools.partial(_register_hook, method))
        for method in (_T.register_hook, _T.register_post_accumulate_grad_hook)
    },
    **{
        method: _on_data(method, Source.expose, needs_detach=True) for method in (_T.numpy, _T.__array__, _T.__dlpack__)
    },
    **{
        getattr(_T, name): _on_data(getattr(_T, name), get_data)
        for get_data, names in _DATA_METHODS.items()
        for name in names
        if hasattr(_T, name)
    },
    **{func: functools.partial(_differentiate, func) for func in DIFFERENTIATE},
}
