"""A whole tensor whose values are not fetched yet, which is how a framework's checkpoint fits in a rank's memory."""

import gc
import weakref
from collections.abc import Iterable
from typing import Any, SupportsIndex

import torch
from torch import Tensor

from functional_fsdp import _torch
from functional_fsdp._comm.world import World, world_on
from functional_fsdp._layout.leaves import Leaf
from functional_fsdp._sharded import Sharded, leaf_of, wrap_shard
from functional_fsdp._torch.arguments import name_of, swapped
from functional_fsdp._torch.typedefs import Args, Func, Kwargs, OpOverload, Types

from ..stored import DeferredTensor

# A smaller tensor is read at once. That includes a generator's state, which C++ takes without asking its class.
SMALLEST_BYTES = 2**14
_PROPERTIES = "shape dtype device layout ndim nbytes requires_grad is_meta is_cpu is_cuda is_sparse"
_QUERIES = {
    *(getattr(Tensor, name).__get__ for name in _PROPERTIES.split()),
    *(getattr(Tensor, name) for name in "size dim numel stride element_size is_floating_point __len__".split()),
}
_unread: weakref.WeakValueDictionary[int, "LazyTensor"] = weakref.WeakValueDictionary()  # By id.


class LazyTensor(Tensor):
    """Passes for a contiguous CPU tensor.

    `target.copy_(lazy)`, which is what `load_state_dict` does, reads only this rank's rows of a sharded target, and
    keeps nothing. Any other use reads it all, and turns this very object into a plain tensor.
    """

    _redirects = True  # A sharded operand lets this class go first.
    _deferred: DeferredTensor
    _kept: Tensor | None = None  # Once an operator has needed them, since it may have written to them.

    @classmethod
    def __torch_function__(cls, func: Func, types: Types, args: Args = (), kwargs: Kwargs | None = None) -> object:
        kwargs = kwargs or {}
        if func in _QUERIES:
            with _torch.no_overrides():
                return func(*args, **kwargs)
        if name_of(func) == "copy_" and len(args) > 1 and not isinstance(args[0], LazyTensor):
            return func(args[0], _read_for(args[0], args[1]), *args[2:], **kwargs)
        args, kwargs = swapped(_made_plain, args, kwargs)
        return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: OpOverload, types: Types, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        """Serves what skips `__torch_function__`, such as another subclass's work on its parts."""
        if func is torch.ops.aten.copy_.default and not isinstance(args[0], LazyTensor):
            return func(args[0], _read_for(args[0], args[1]), *args[2:])
        args, kwargs = swapped(_kept_values, args, kwargs or {})
        return func(*args, **kwargs)

    def __deepcopy__(self, memo: dict[int, object]) -> Tensor:
        return lazy(self._deferred) if self._kept is None else self._kept.clone()

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        return read(self).__reduce_ex__(protocol)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(read(self))


class _WithoutMemory(LazyTensor):
    """One that no file's mapping stands behind."""

    _stands_for_a_shard = True  # So `plain.data = lazy`, which no method can intercept, is refused.

    def full_tensor(self) -> Tensor:
        return read(self)


def lazy(deferred: DeferredTensor, mapped: Tensor | None = None) -> LazyTensor:
    """A tensor that reads from `deferred`. `mapped` has the same values, for code that goes straight to the memory."""
    with torch.inference_mode(False):
        if mapped is None:
            tensor: LazyTensor = _torch.hollow(_WithoutMemory, deferred.meta, torch.device("cpu"))
        else:
            tensor = mapped.as_subclass(LazyTensor)
    tensor._deferred = deferred
    _unread[id(tensor)] = tensor
    return tensor


def to_be_gathered(deferred: DeferredTensor) -> LazyTensor:
    """One whose reading is collective. So `read_remaining` leaves it, should an error's traceback keep it alive."""
    tensor = lazy(deferred)
    del _unread[id(tensor)]
    return tensor


def lazy_if_large(deferred: DeferredTensor) -> Tensor:
    return deferred.read() if deferred.meta.nbytes < SMALLEST_BYTES else lazy(deferred)


def is_dense(tensor: Tensor) -> bool:
    """Whether a tensor is an ordinary one, with all of its values in its one storage."""
    is_special = tensor.layout != torch.strided or tensor.is_meta or tensor.is_quantized or tensor.is_nested
    return type(tensor) in (Tensor, torch.nn.Parameter) and not is_special


def read(tensor: LazyTensor) -> Tensor:
    """All of its values. It stays lazy, and does not keep them."""
    with torch.inference_mode(False):
        return tensor._deferred.read() if tensor._kept is None else tensor._kept


def read_shard(tensor: Any, leaf: Leaf, world: World) -> Tensor:
    """This rank's rows of a lazy tensor, as a sharded tensor."""
    if tensor._kept is None:
        return wrap_shard(tensor._deferred.shard(leaf, world, tensor.dtype), leaf, world)
    return wrap_shard(world.place.part(leaf, tensor._kept).to(world.device, copy=True), leaf, world)


def read_remaining(spared: Iterable[Tensor] = ()) -> None:
    """Reads the lazy tensors that somebody has kept. Call it at the end of a load, since their files may then go."""
    ids = set(map(id, spared))
    if set(_unread) - ids:
        gc.collect()  # Most likely nobody has, and a cycle holds them.
    for tensor in [tensor for number, tensor in _unread.items() if number not in ids]:
        _made_plain(tensor)


def _read_for(target: Tensor, source: LazyTensor) -> Tensor:
    """As much of `source` as `target` takes on this rank."""
    if not isinstance(target, Sharded) or target.shape != source._deferred.shape:
        return read(source)
    world = world_on(target.device_mesh)
    return read_shard(source, leaf_of(target, "", world), world)


def _kept_values(tensor: Tensor) -> Tensor:
    if not isinstance(tensor, LazyTensor):
        return tensor
    tensor._kept = read(tensor)
    return tensor._kept


def _made_plain(tensor: Tensor) -> Tensor:
    """The same object as a plain tensor, or, while it cannot become one, the values that it keeps."""
    if not isinstance(tensor, LazyTensor) or _torch.is_held_by_cpp(tensor):
        return _kept_values(tensor)
    with torch.inference_mode(False):
        _torch.become(tensor, read(tensor).detach())
    vars(tensor).clear()
    tensor.__class__ = Tensor  # type: ignore[assignment]
    _unread.pop(id(tensor), None)
    return tensor
