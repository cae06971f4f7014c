"""The methods that reach a tensor's memory without an operator: `.data = ...`, NumPy's arrays, and pointers."""

import functools
import weakref
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.distributed.tensor import DTensor

from functional_fsdp import _torch
from functional_fsdp._torch.arguments import name_of, swapped
from functional_fsdp._torch.typedefs import Func

from . import views
from .aliases import mark_exposed
from .fallback import WholeOperands
from .tensor import Sharded, as_sharded, base_of, current_local, gathered, make_sharded

_CURE = "Use `.to_local()` for this rank's rows, or `.full_tensor()`, on all ranks, for a whole copy."


@functools.total_ordering
class SplitAddress:
    """What `data_ptr()` gives for a split tensor. It tells tied weights apart, and no kernel can take it."""

    def __init__(self, local: Tensor) -> None:
        self._key = id(local.untyped_storage()) + int(local.storage_offset()) * local.element_size()

    def __eq__(self, other: object) -> bool:
        return self._key == getattr(other, "_key", other)

    def __lt__(self, other: "SplitAddress | int") -> bool:
        return bool(self._key < (other._key if isinstance(other, SplitAddress) else other))

    def __hash__(self) -> int:
        return self._key

    def __repr__(self) -> str:
        return f"<the address of a sharded tensor, #{self._key:x}>"

    def __index__(self, *_: object) -> NoReturn:
        raise RuntimeError(f"a sharded tensor has no address that a kernel could use. {_CURE}")

    __int__ = __add__ = __radd__ = __sub__ = __rsub__ = __mod__ = __and__ = __index__
    _as_parameter_ = property(__index__)  # What ctypes asks for.


def assign(tensor: Sharded, value: Tensor) -> None:
    """Does `tensor.data = value`.

    It shares the memory of a value that is sharded alike, and copies its rows from any other.
    """
    if not isinstance(value, Tensor):
        raise TypeError(f"a tensor's data must be a tensor, not {type(value).__name__}")
    if tensor.requires_grad and not (value.is_floating_point() or value.is_complex()):
        raise RuntimeError(f"a tensor that requires a gradient cannot have data of {value.dtype}")
    if tensor._name is not None and _torch.local_of(tensor).requires_grad:
        raise RuntimeError(f"{tensor._name} is being differentiated, so its `.data` cannot change. Use `params | ...`.")
    value = as_sharded(value) if isinstance(value, DTensor) else value
    sharding = tensor._sharding
    if value.shape != tensor.shape:
        views.refuse_for_a_leaf(tensor, "assigning to `.data` would change")
        sharding = sharding.replicated(value.shape)
    is_leaf = tensor._name is not None
    watched = None
    if isinstance(value, Sharded) and (not is_leaf or _can_be_leaf(value, tensor)):
        current_local(value)
    else:
        source = _torch.local_of(value) if isinstance(value, Sharded) else value
        with torch.no_grad(), torch.inference_mode(tensor.is_inference()):
            rows = sharding.part(gathered(value).detach())
            value = make_sharded(rows.to(tensor.device, copy=True, memory_format=torch.contiguous_format), sharding)
        watched = _torch.version_only(source) if is_leaf and not source.is_inference() else None
    views.become(tensor, value)
    tensor._assigned_from = None if watched is None else (watched, _torch.version(watched))
    if not tensor.is_inference():  # A backward pass that is still to come would gather the new values.
        torch.autograd.graph.increment_version(_torch.local_of(tensor))


def _can_be_leaf(value: Sharded, leaf: Sharded) -> bool:
    """Whether a leaf of Params can take over this value's memory as it is."""
    is_alike = value._sharding is leaf._sharding and (value.device, value.is_inference()) == (leaf.device, False)
    return is_alike and value._whole_copy is None and value.is_contiguous() and not (value.is_conj() or value.is_neg())


def _is_all_local(tensor: Sharded) -> bool:
    """Whether the local tensor is the whole, and the only copy on this rank."""
    return not tensor._sharding.split_axes and tensor._whole_copy is None


def _exposed_local(tensor: Sharded) -> Tensor:
    """The local tensor, for code whose writes cannot be seen."""
    local = current_local(tensor)
    mark_exposed(local)
    return local.detach().requires_grad_(tensor.requires_grad)


def _pointer(method: Func, tensor: Sharded) -> object:
    if _is_all_local(tensor):
        return method(_exposed_local(tensor))
    return SplitAddress(_torch.local_of(tensor))


def _exported(method: Func, tensor: Sharded, *args: object, **kwargs: object) -> object:
    if not _is_all_local(tensor):
        raise RuntimeError(f"a sharded tensor's memory is on several ranks, so no other library can share it. {_CURE}")
    return method(_exposed_local(tensor), *args, **kwargs)


def _array(method: Func, tensor: Sharded, *args: object, **kwargs: object) -> object:
    """A NumPy array.

    That of a split tensor is a copy, which is read-only while there are shards that a write would miss.
    """
    if _is_all_local(tensor):
        return method(_exposed_local(tensor), *args, **kwargs)
    whole = gathered(tensor).detach().requires_grad_(tensor.requires_grad)
    array = method(whole, *args, **kwargs).copy()
    if whole.is_cpu and array.itemsize == whole.element_size():  # Otherwise it is a copy for a plain tensor too.
        array.flags.writeable = False
        shards = base_of(tensor).local.untyped_storage()
        array_ref = weakref.ref(array)
        when_shards_are_freed = weakref.finalize(shards, _allow_writes, array_ref)
        weakref.finalize(array, when_shards_are_freed.detach)
    return array


def _allow_writes(array_ref: "Callable[[], NDArray[np.generic] | None]") -> None:
    if (array := array_ref()) is not None:
        array.flags.writeable = True


def _applied(method: Func, tensor: Tensor, *args: object) -> Tensor:
    """`apply_` and `map_`, which call a Python function on each element."""
    if tensor.requires_grad:
        raise RuntimeError(f"Can't call {name_of(method)}() on a tensor that requires grad. Use detach() first.")
    operands = WholeOperands([tensor] if isinstance(tensor, Sharded) else [])
    wholes, _ = swapped(operands.whole, [tensor, *args], {})
    method(*wholes)
    operands.write_back(name_of(method), may_differ=True)
    return tensor


def _is_set_to(tensor: Tensor, other: Tensor) -> bool:
    if not (isinstance(tensor, Sharded) and isinstance(other, Sharded) and tensor._sharding is other._sharding):
        return False
    return _torch.local_of(tensor).is_set_to(_torch.local_of(other))


def _as_subclass(tensor: Sharded, cls: type[Tensor]) -> Tensor:
    if issubclass(Sharded, cls):
        return tensor.view_as(tensor)
    raise RuntimeError(f"a sharded tensor cannot become a {cls.__name__}. {_CURE}")


def _read(method: Func, tensor: Sharded) -> object:
    """Reads values on the host. `torch.tensor([...])` does so for its items with `__torch_dispatch__` turned off."""
    return method(gathered(tensor).detach())


def _of_local(method: Func, tensor: Sharded, *args: object) -> object:
    local = current_local(tensor)
    result = method(local, *args)
    return tensor if result is local else result


def _refuse_storage(tensor: Tensor) -> NoReturn:
    """safetensors asks for the typed storage once the untyped one has no address. Little else still does."""
    raise RuntimeError(
        "a sharded tensor has no storage that safetensors could use. On all ranks, save with "
        '`ff.export(adopted.params, "model.safetensors")`, and load with `model.load_state_dict(load_file(path))`. '
        "Or put `with ff.whole_weights():`, on all ranks, around the code that saves."
    )


def _refuse_as_data(target: Tensor, value: Tensor) -> None:
    """Refuses `plain.data = sharded`, after which the plain tensor would have a null pointer."""
    is_sharded = isinstance(value, Sharded) or hasattr(type(value), "_stands_for_a_shard")
    if is_sharded and not (isinstance(target, DTensor) or hasattr(type(target), "_stands_for_a_shard")):
        raise RuntimeError(f"a plain tensor's `.data` cannot be a sharded tensor. {_CURE} Or use copy_.")


_GUARD = _torch.before_data_is_set(_refuse_as_data)  # The check stays registered while this is alive.
_T: Any = Tensor
_HANDLERS: dict[Func, list[str]] = {
    _pointer: ["data_ptr", "const_data_ptr"],
    _read: ["tolist", "item", "__float__", "__int__", "__bool__", "__complex__", "__index__"],
    _exported: ["__dlpack__"],
    _array: ["numpy", "__array__"],
    _applied: ["apply_", "map_", "map2_"],
    _of_local: ["share_memory_", "is_shared", "is_pinned", "record_stream"],
}
OVERRIDES: dict[Func, Func] = {
    _T.data.__set__: assign,
    _T.storage: _refuse_storage,
    _T.is_set_to: _is_set_to,
    _T.as_subclass: _as_subclass,
    _T.__cuda_array_interface__.__get__: functools.partial(_exported, _T.__cuda_array_interface__.__get__),
    **{
        method: functools.partial(override, method)
        for override, names in _HANDLERS.items()
        for name in names
        if (method := getattr(Tensor, name, None))
    },
}
