"""A handle has a weight's shape and dtype and no memory. Autograd saves it, and only kernels see the data.

This file is the part below autograd: a view or a cast of a handle is a handle, and anything else runs on plain
tensors. `_parameter.py` is the part above, which makes a handle behave as the Parameter that it stands for.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from functional_fsdp import _torch
from functional_fsdp._comm.messages import Weight
from functional_fsdp._gather.call_state import CallState
from functional_fsdp._torch.views import View

from .operations import widened
from .source import Source, laid_out

aten = torch.ops.aten
H = TypeVar("H", bound="Handle")


class Handle(Tensor):
    __slots__ = ("_is_alias", "_source", "_view")
    _source: Source
    _view: View
    _is_alias: bool  # The model kept it from an earlier call.

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if (special := _special(op)) and (result := special(op, args, kwargs or {})) is not NotImplemented:
            return result
        if not kwargs:
            return op(*map(read, args))
        return op(*map(read, args), **{name: read(value) for name, value in kwargs.items()})

    def __repr__(self) -> str:  # type: ignore[override]
        """Printing must not start a collective, since often one rank prints."""
        return f"Handle({self._source.weight.leaf.name}, {tuple(self._view.meta.shape)}, {self._view.meta.dtype})"

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.__deepcopy__({}).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        values = self.detach().clone()
        is_weight = isinstance(self, WeightHandle)
        return memo.setdefault(id(self), nn.Parameter(values, self.requires_grad) if is_weight else values)


class WeightHandle(Handle, nn.Parameter):
    """The handle in a module's slot."""

    __slots__ = ()


def make_handle(cls: type[H], source: Source, view: View) -> H:
    if torch.is_inference_mode_enabled():  # A view must be as normal a tensor as its base.
        with torch.inference_mode(False):
            return make_handle(cls, source, view)
    handle = _torch.hollow(cls, view.meta, source.call.device)
    handle._source = source
    handle._view = view
    handle._is_alias = False
    if view.has_lazy_bits:
        _torch.copy_lazy_bits(handle, view.meta)
    return handle


def make_weight_handle(call: CallState, weight: Weight) -> WeightHandle:
    own = call.model.weights[weight.index]
    cls = _handle_class(call.model.classes[weight.index])
    handle = make_handle(cls, Source(call, weight), call.spec.views[weight.index])
    handle.__dict__ = own.__dict__  # An attribute of either is an attribute of both.
    return handle


def plain(tensor: Tensor) -> Tensor:
    """An ordinary tensor with the same values and the same place in the graph."""
    return tensor.clone() if isinstance(tensor, Handle) else tensor


def rebind(handle: Handle, value: Tensor, exact: Tensor | None = None) -> None:
    """`handle.data = value`. Views taken earlier keep the old data, as they do in PyTorch.

    `exact` is the value in the stored dtype, if that is known better than from the value itself.
    """
    source = handle._source
    meta = handle._view.meta
    if value.shape != meta.shape or value.device != source.call.device:
        raise RuntimeError(
            f"{source.weight.leaf.name} is {tuple(meta.shape)} on {source.call.device}, and cannot become "
            f"{tuple(value.shape)} on {value.device} inside a call. Change the model, then shard it again."
        )
    stored = source.exact_dtype(handle._view)
    if value.dtype not in (meta.dtype, stored):
        raise RuntimeError(
            f"{source.weight.leaf.name} cannot change from {meta.dtype} to {value.dtype} inside a call. "
            "Use shard(..., compute_dtype=...), or params.copy(dtype)."
        )
    if isinstance(value, Handle) and value._view is handle._view:
        handle._source = value._source
        return
    if not source.call.is_running and source.copy is None:
        source.write()  # Raises.
    data = read(value).detach()
    handle._source = Source(source.call, source.weight, source.is_weight)
    if not handle._view.is_whole:
        handle._view = View(torch.empty_like(meta))
        _torch.reshape_hollow(handle, handle._view.meta)
    meta = handle._view.meta
    if stored is not None:
        exact = _read_exact(value).clone() if exact is None else exact.detach()
        handle._source.exact = _alike(exact, meta, stored)
        if data.dtype != meta.dtype:
            data = exact
    handle._source.copy = _alike(data, meta, meta.dtype)


def _alike(data: Tensor, meta: Tensor, dtype: torch.dtype) -> Tensor:
    is_alike = data.dtype == dtype and data.stride() == meta.stride() and data.storage_offset() == 0
    return data if is_alike else laid_out(data, meta, dtype)


def _read_exact(value: Tensor) -> Tensor:
    return (value._source.read_exact(value._view) if isinstance(value, Handle) else value).detach()


@functools.cache
def _handle_class(cls: type) -> type[WeightHandle]:
    """The handle of a Parameter subclass has that class's methods too."""
    return WeightHandle if cls is nn.Parameter else type(cls.__name__, (WeightHandle, cls), {"__slots__": ()})


def read(value: Any) -> Any:
    """The data of each handle, outside the graph."""
    if isinstance(value, Handle):
        return value._view.of(value._source.read())
    return [read(item) for item in value] if type(value) in (list, tuple) else value


@functools.cache
def _special(op: Any) -> Callable[[Any, Any, Any], Any] | None:
    """How to run an operator that does more than read its arguments."""
    if op is aten._to_copy.default:
        return _cast
    if op.overloadpacket in (aten.native_batch_norm, aten.cudnn_batch_norm, aten.miopen_batch_norm):
        return _batch_norm
    # Inference mode skips autograd, which is where these are taken apart. Some say "view" and then copy.
    may_alias = op.is_view or op.overloadpacket in (aten.batch_norm, aten.instance_norm)
    if may_alias and op.has_kernel_for_dispatch_key(torch.DispatchKey.CompositeImplicitAutograd):
        return lambda op, args, kwargs: op.decompose(*args, **kwargs)
    if torch.Tag.inplace_view in op.tags:
        return _reshape
    if _torch.written_arguments(op):
        return _write
    return _view if op.is_view else None


def _view(op: Any, args: Any, kwargs: Any) -> Any:
    base = args[0]
    if not isinstance(base, Handle):
        return NotImplemented
    view = base._view.then(op, args[1:], kwargs)
    if isinstance(view, View):
        return make_handle(Handle, base._source, view)
    return [make_handle(Handle, base._source, one) for one in view]


def _cast(op: Any, args: Any, kwargs: Any) -> Any:
    """Autocast would otherwise save a copy of every weight for backward."""
    source = args[0]._source
    view = args[0]._view
    stays = kwargs.get("device") in (None, source.call.device) and kwargs.get("layout") in (None, torch.strided)
    if not stays or source.copy is not None or kwargs.get("pin_memory") or view.meta.is_complex():
        return NotImplemented
    meta = op(view.meta, dtype=kwargs.get("dtype"), memory_format=kwargs.get("memory_format"))
    return make_handle(Handle, source.casted(view, meta), View(meta))


def _write(op: Any, args: Any, kwargs: Any, targets: list[tuple[int, str]] | None = None) -> Any:
    handles: list[Any] = []
    for at, name in targets or _torch.written_arguments(op):
        value = args[at] if at < len(args) else kwargs.get(name)
        handles += [item for item in (value if type(value) in (list, tuple) else [value]) if isinstance(item, Handle)]
    # A copy from the compute dtype that gets here may be of the weight itself, so only what it changes is stored.
    is_rounded = op is aten.copy_.default and type(args[1]) is Tensor and args[1].dtype == args[0].dtype
    exact = {id(it): dtype for it in handles if not is_rounded and (dtype := it._source.exact_dtype(it._view))}
    widest = max(exact.values(), key=lambda dtype: dtype.itemsize, default=None)
    data = {
        id(it): (it._source.write_exact(it._view) if id(it) in exact else it._view.of(it._source.write())).detach()
        for it in handles
    }

    def resolve(value: Any) -> Any:
        if type(value) in (list, tuple):
            return [resolve(item) for item in value]
        if id(value) in data:
            return data[id(value)]
        return widened(_read_exact(value), widest) if widest and isinstance(value, Tensor) else read(value)

    result = op(*map(resolve, args), **{name: resolve(value) for name, value in kwargs.items()})
    for handle in handles:
        if data[id(handle)].shape != handle._view.meta.shape:
            raise RuntimeError(f"{op} resized {handle._source.weight.leaf.name}, which cannot change its shape")
        if id(handle) in exact:
            handle._view.of(handle._source.write()).copy_(data[id(handle)])
    back = {id(data[id(handle)]): handle for handle in handles}
    data.clear()  # `resolve` refers to itself, and would hold the data until the garbage collector ran.
    return tuple(back.get(id(one), one) for one in result) if type(result) is tuple else back.get(id(result), result)


def _batch_norm(op: Any, args: Any, kwargs: Any) -> Any:
    """Its schema does not say that it writes the running statistics, which some models keep as frozen weights."""
    if not args[5]:
        return NotImplemented
    out, *rest = _write(op, args, kwargs, [(3, "running_mean"), (4, "running_var")])
    if out.dtype == args[0].dtype:
        return out, *rest
    # It ran in the statistics' stored dtype. What it saves for backward is float32 on a GPU, and otherwise the input's.
    return out.to(args[0].dtype), *(saved if saved.is_cuda else saved.to(args[0].dtype) for saved in rest)


def _reshape(op: Any, args: Any, kwargs: Any) -> Any:
    handle = args[0]
    if not isinstance(handle, Handle):
        return NotImplemented
    if op is aten.set_.source_Tensor:
        rebind(handle, args[1])
    elif op is not aten.detach_.default:
        if isinstance(handle, WeightHandle) or op.overloadpacket in (aten.set_, aten.resize_, aten.resize_as_):
            name = handle._source.weight.leaf.name
            raise RuntimeError(f"{op} would change the shape or the storage of {name}, which a call cannot do")
        meta = op(handle._view.meta.detach(), *args[1:], **kwargs)
        handle._view = View(meta, handle._view.replays)
        _torch.reshape_hollow(handle, meta)
    return handle
